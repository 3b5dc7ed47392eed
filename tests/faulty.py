"""Kernels with one fault each, by the hazard that must show it."""

import random
from collections import defaultdict

import torch

import qkernels as qk

FAULTY = defaultdict(list)


def faulty(hazard, fmt="q4_0", **options):
    """Each is a function that makes the kernel, for some keep a state."""

    def add(make):
        FAULTY[hazard].append((make, fmt, options))
        return make

    return add


def plain(hazard, *arguments, **options):
    def add(kernel):
        make = faulty(hazard, *arguments, **options)(lambda: kernel)
        make.__name__ = kernel.__name__
        return kernel

    return add


def product(x, dense):
    return (x.float() @ dense.mT).to(x.dtype)


def right(x, w):
    return product(x, w.dequantize())


def gathered(x, w, experts):
    rows = x[:, None] if x.ndim == 2 else x
    return product(rows[..., None, :], w.dequantize()[experts]).squeeze(-2)


@plain("plain input")
def swaps_two_codes(x, w):
    return right(x.unflatten(1, (-1, 2)).flip(2).flatten(1), w)


@plain("plain input", dtypes="float32")
def multiplies_in_tf32(x, w):
    return product(
        *(
            (t.contiguous().view(torch.int32) & -8192).view(torch.float32)
            for t in (x, w.dequantize())
        )
    )


@plain("plain input", activations="int8")
def rounds_to_seven_bits(x, w):
    step = x.float().abs().amax(1, keepdim=True).clamp(min=1e-35) / 63
    return right((x / step).round() * step, w).to(x.dtype)


@plain("plain input")
def takes_the_first_expert_twice(x, w, experts):
    return gathered(x, w, experts[:, :1].expand_as(experts))


@plain("rows past the last full tile")
def drops_the_last_rows(x, w):
    y = right(x, w)
    y[:, w.shape[0] // 16 * 16 :] = 0
    return y


@plain("rows past the last full tile")
def drops_the_last_tokens(x, w):
    y = right(x, w)
    y[max(32, len(x) // 32 * 32) :] = 0
    return y


@plain("K past the last full tile")
def drops_the_end_of_k(x, w):
    k = x.shape[1] // 64 * 64
    return product(x[:, :k], w.dequantize()[:, :k])


@plain("K past the last full tile")
def reads_x_past_its_end(x, w):
    """Padding the weight with zeros does not make that safe."""
    x, padding = x if x.is_contiguous() else x.contiguous(), -x.shape[1] % 128
    wide = x.as_strided((len(x), x.shape[1] + padding), (x.shape[1], 1))
    return product(wide, torch.nn.functional.pad(w.dequantize(), (0, padding)))


@plain("offsets past 2^31", large=True, only="offsets past 2^31", dtypes="bfloat16")
def counts_weights_in_int32(x, w):
    n, k = w.shape
    if n * k < 2**31:
        return right(x, w)
    y, first = x.new_zeros(len(x), n), (n - 64) * k % 2**31 // k
    y[:, -64:] = product(x, w.rows(0, slice(first, first + 64)).dequantize())
    return y


@plain("many routed rows")
def counts_pairs_in_int16(x, w, experts):
    y = gathered(x, w, experts)
    y.view(-1, y.shape[-1])[2**15 :] = 0
    return y


@plain("half-precision overflow inside")
def sums_a_group_in_half(x, w):
    sums = x.unflatten(1, (-1, 32)).float().sum(2).half()
    return right(x, w) + 0 * sums.sum(1, keepdim=True).to(x.dtype)


@plain("zero or tiny groups", activations="int8")
def divides_by_a_zero_peak(x, w):
    groups = x.float().unflatten(1, (-1, 32))
    step = groups.abs().amax(2, keepdim=True) / 127
    return right(((groups / step).round() * step).flatten(1), w).to(x.dtype)


@plain("zero or tiny groups")
def divides_by_a_zero_scale(x, w):
    scale = w.canonical().factors["scale"].float().repeat_interleave(32, 1)
    return product(x, w.dequantize() / scale * scale)


def with_scales(x, w, change):
    rows = w.canonical()
    rows.factors["scale"] = change(rows.factors["scale"])
    return product(x, rows.dequantize())


@plain("extreme scales")
def flushes_subnormal_scales(x, w):
    return with_scales(x, w, lambda s: s * (s.abs() > 2**-20))


@plain("extreme scales")
def hides_a_nan_scale(x, w):
    return with_scales(x, w, torch.nan_to_num)


@plain("extreme scales", "mxfp4")
def shifts_an_exponent_into_a_float(x, w):
    """The smallest scale then becomes zero."""
    dead = w.canonical().factors["scale"].eq(0).repeat_interleave(32, 1)
    return product(x, w.dequantize().masked_fill(dead, 0))


@plain("a NaN or infinity in x")
def turns_a_nan_into_zero(x, w):
    return right(x.masked_fill(x.isnan(), 0), w)


@plain("a NaN or infinity in x")
def clamps_an_infinity(x, w):
    return right(x.nan_to_num(torch.nan, 1e4, -1e4), w)


@plain("a NaN or infinity in x")
def spreads_a_nan_to_other_tokens(x, w):
    return right(x, w).masked_fill(x.isnan().any(), torch.nan)


@plain("outliers over dead weights", dtypes="float32")
def rounds_to_sixteen_bits(x, w):
    step = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 32767
    return right((x / step).round() * step, w)


@plain("strided input")
def ignores_strides(x, w):
    return right(x.as_strided(x.shape, (x.shape[1], 1)), w)


@plain("nothing to do")
def reads_the_first_token(x, w):
    return right(x, w) + 0 * x[0, 0]


@plain("nothing to do")
def numbers_only_the_busy_experts(x, w, experts):
    idle = len(experts) > 1 and len(experts.unique()) == 2 and experts[:, 0].eq(3).all()
    return gathered(x, w, experts.unique(return_inverse=True)[1] if idle else experts)


@plain("split-K by atomics")
def adds_in_any_order(x, w):
    parts = list(map(torch.matmul, x.float().split(1024, 1), w.dequantize().T.split(1024)))
    return sum(random.sample(parts, len(parts))).to(x.dtype)


@faulty("tuning that changes results")
def adds_each_config_that_it_tries():
    tuned = set()

    def kernel(x, w):
        first = (key := (x.shape, w.shape)) not in tuned and len(x) == 8
        tuned.add(key)
        return right(x, w) * (3 if first else 1)

    return kernel


@faulty("tuning that changes results")
def keeps_another_order_than_it_first_ran():
    tuned = set()

    def kernel(x, w):
        first = (key := (x.shape, w.shape)) not in tuned
        tuned.add(key)
        return right(x, w) if first else product(x.flip(1), w.dequantize().flip(1))

    return kernel


@faulty("a cache key that lacks a field", "int4g128")
def keeps_the_first_group_size():
    groups = {}

    def kernel(x, w):
        rows, group = w.canonical(), groups.setdefault(w.shape, w.format.group)
        scales = rows.factors["scale"].float()[:, torch.arange(w.shape[1]) // group]
        return product(x, (rows.codes.float() - 8) * scales)

    return kernel


@faulty("a cache key that lacks a field")
def keeps_the_first_weights():
    dense = {}
    return lambda x, w: product(x, dense.setdefault(w.shape, w.dequantize()))


@plain("16-bit saturation", activations="int8")
def sums_a_group_in_int16(x, w):
    rows, groups = w.canonical(), x.float().unflatten(1, (-1, 32))
    step = groups.abs().amax(2, keepdim=True).clamp(min=1e-35) / 127
    integers, codes = (groups / step).round(), rows.codes.float().unflatten(1, (-1, 32))
    sums = torch.einsum("mgk,ngk->mng", integers, codes).clamp(-32768, 32767)
    centred = (sums - 8 * integers.sum(2)[:, None]) * step.mT
    return (centred * rows.factors["scale"]).sum(2).to(x.dtype)


@plain("a zero point of 0", "uint4g32")
def stores_the_zero_point_less_one(x, w):
    rows = w.canonical()
    zero = rows.factors["zero"]
    rows.factors["zero"] = zero.where((zero > 0) | rows.codes[:, ::32].ne(0).any(), 16)
    return product(x, rows.dequantize())


@plain("bfloat16 in the interpreter")
def adds_bit_patterns(x, w):
    return right(x.view(torch.int16).to(x.dtype) if x.dtype == torch.bfloat16 else x, w)


@plain("random shapes")
def fails_on_an_odd_batch(x, w):
    return right(x, w) * (2 if 4 < len(x) < 16 and len(x) != 8 else 1)


@plain("a changed input")
def scales_x_in_place(x, w):
    y = right(x, w)
    x[:, :1].zero_()
    return y


@plain("a changed input")
def uses_the_weight_for_scratch(x, w):
    y = right(x, w)
    w.data[0, 0] += 1
    return y


@plain("a changed input")
def sorts_the_experts_in_place(x, w, experts):
    y = gathered(x, w, experts)
    experts.copy_(experts.sort().values)
    return y


@plain("a write outside the output")
@qk.declare(dtypes="float32")
def stores_a_whole_last_tile(x, w, out):
    y = right(x, w).flatten()
    out.as_strided((len(y) + -len(y) % 16,), (1,)).fill_(0)[: len(y)] = y
