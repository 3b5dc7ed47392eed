"""The documented error bounds, written apart from the bench's own check."""

import pytest
import torch

import qkernels as qk

MODES = ["exact", "int8"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Each width, each kind of table, each encoding of a factor, each term and each block structure.
SAMPLE = [
    *("q1_0", "tq2_0", "q2_k", "q3_k", "q4_0", "q5_k", "q6_k", "q8_0", "iq4_xs", "nf4"),
    *("mxfp4", "nvfp4", "mxfp8", "affine1g32", "affine3g64:bfloat16", "uint4g128:permuted"),
    "uint7g16:float32",
]
EVERY = list(
    dict.fromkeys(
        [
            *qk.FORMATS,
            *SAMPLE,
            *(
                f"{kind}{bits}g{g}"
                for kind in ("int", "uint")
                for bits in range(1, 9)
                for g in (16, 256)
            ),
            *(
                f"{name}:{t}"
                for name in ("affine4g64", "int4g128", "fp8g32")
                for t in ("bfloat16", "float32")
            ),
        ]
    )
)


def kernels_for(fmt):
    return ["triton", "dot"] + ["lut"] * (fmt.bits <= 4 and isinstance(fmt.table, range))


def packed(w, kernel):
    if kernel not in kernels_for(w.format):
        pytest.skip("the table lookup takes evenly spaced values of 1 to 4 bits")
    return w.to("cuda") if kernel == "triton" and torch.cuda.is_available() else w.pack(kernel)


def laid_out(w, layout):
    """For another instruction set than this machine's best."""
    data = torch.empty(1, layout.nbytes(*w.shape), dtype=torch.uint8)
    band = slice(0, w.shape[0])
    layout.pack(w.rows(0, band), data[0], band)
    return data


def multiply(x, w, activations="exact"):
    return qk.matmul(x.to(w.device), w, activations=activations).cpu()


def reference(x, w):
    return x.double() @ w.dequantize().cpu().double().T


def nmse(y, expected, dim=None):
    return (y.double() - expected).square().sum(dim) / expected.square().sum(dim)


def assert_within_bound(y, x, w, activations="exact"):
    expected = reference(x, w)
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    if activations != "exact":
        assert nmse(y, expected) <= {"int8": 1e-4, "int8-token": 3e-4}[activations]
    elif x.dtype == torch.float32:
        assert nmse(y, expected, -1 if y.shape[-1] >= 16 else None).max() <= 1e-8
    else:
        dense = x @ w.dequantize().cpu().to(x.dtype).T
        assert nmse(y, expected) <= 4 * nmse(dense, expected)
