"""Import, export, quantizers and checkpoints against MLX itself."""

import json

import numpy as np
import pytest
import torch
from numerics import DTYPES

import qkernels as qk

AFFINE = [(bits, (32, 64, 128)[bits % 3]) for bits in (1, 2, 3, 4, 5, 6, 8)]
MODES = {f"affine{b}g{g}": {"bits": b, "group_size": g} for b, g in AFFINE}
MODES |= {mode: {"mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")}


def values_in_mlx(mx, codes, scales, biases=None, **how):
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    return np.array(mx.dequantize(codes, scales, biases, **how, dtype=mx.float32))


def in_mlx(mx, w):
    return {k: mx.array(v) if torch.is_tensor(v) else v for k, v in w.to_mlx().items()}


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_import_export_and_quantizer(mx, name, dtype):
    dense = torch.randn(2, 64, 256) * torch.logspace(-4, 2, 64)[:, None]
    dense[0, 0], dense[0, 1], dense[0, 2] = 0, 1, dense[0, 40].abs()
    dense[0, 3] = torch.randint(-24, 25, (256,)) / 4  # ties
    arrays = mx.quantize(mx.array(dense.to(dtype)), **MODES[name])
    w = qk.from_mlx(*arrays, **MODES[name])
    assert (str(w.format), w.shape) == (name, dense.shape)
    assert w.nbytes <= 1.06 * sum(array.nbytes for array in arrays)
    np.testing.assert_array_equal(w.dequantize(), values_in_mlx(mx, *arrays, **MODES[name]))
    for ours in (w, qk.quantize(dense.to(dtype), name)):
        for theirs, exported in zip(arrays, in_mlx(mx, ours).values(), strict=False):
            assert theirs.dtype == exported.dtype
            assert mx.array_equal(theirs, exported)


def test_a_global_scale_for_each_expert(mx):
    dense = torch.randn(3, 40, 96) * torch.tensor([1e-4, 0.02, 1e4])[:, None, None]
    peaks = mx.abs(mx.array(dense)).max(axis=(1, 2))
    how = [{"mode": "nvfp4", "global_scale": peak} for peak in peaks]
    arrays = [mx.quantize(mx.array(expert), **h) for expert, h in zip(dense, how, strict=True)]
    expected = np.stack([values_in_mlx(mx, *a, **h) for a, h in zip(arrays, how, strict=True)])
    codes, scales = (mx.stack(list(parts)) for parts in zip(*arrays, strict=True))
    w = qk.from_mlx(codes, scales, None, mode="nvfp4", bits=4, group_size=16, global_scale=peaks)
    for ours in (w, qk.quantize(dense, "nvfp4", global_scale=True), qk.from_mlx(**w.to_mlx())):
        np.testing.assert_allclose(ours.dequantize(), expected, rtol=3e-7)
    one = qk.from_mlx(*arrays[1], **how[1])
    np.testing.assert_allclose(one.dequantize(), expected[1], rtol=3e-7)


@pytest.mark.parametrize("name", ["q1_0", "tq2_0", "q4_0", "q5_k", "uint3g64", "mxfp4"])
def test_mlx_runs_other_formats_values(mx, name):
    w = qk.random_weight((40, 512), name)
    np.testing.assert_allclose(values_in_mlx(mx, **in_mlx(mx, w)), w.dequantize(), atol=1e-8)


@pytest.mark.parametrize(("mode", "groups"), [("mxfp4", 1), ("nvfp4", 2)])
def test_every_scale_byte_follows_mlx_or_is_refused(mx, mode, groups):
    codes = mx.full((256, 4), 0x19191919, mx.uint32)
    scales = mx.repeat(mx.arange(256).astype(mx.uint8)[:, None], groups, axis=1)
    expected = values_in_mlx(mx, codes, scales, mode=mode)
    good = np.isfinite(expected[:, 0])
    w = qk.from_mlx(np.array(codes)[good], np.array(scales)[good], mode=mode)
    np.testing.assert_array_equal(w.dequantize(), expected[good])
    for row in np.flatnonzero(~good).tolist():
        with pytest.raises(ValueError, match="NaN"):
            qk.from_mlx(codes[row : row + 1], scales[row : row + 1], mode=mode)


CODES, HALVES, BYTES = torch.zeros(2, 8).int(), torch.ones(2, 1).half(), torch.ones(2, 4).byte()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: qk.from_mlx(CODES, HALVES), "needs biases"),
        (lambda: qk.from_mlx(CODES, HALVES, HALVES, bits=3), "not 3 bits in groups of 64"),
        (lambda: qk.from_mlx(CODES, HALVES, HALVES, bits=7), "not 7"),
        (lambda: qk.from_mlx(CODES, HALVES, HALVES[:1]), r"\[1, 1\]"),
        (lambda: qk.from_mlx(CODES.float(), HALVES, HALVES), "uint32"),
        (lambda: qk.from_mlx(CODES, HALVES, HALVES, global_scale=2), "no global scale"),
        (lambda: qk.from_mlx(CODES, HALVES, mode="mxfp4"), "are uint8"),
        (lambda: qk.from_mlx(CODES, BYTES, mode="fp4"), "unknown mode"),
        (lambda: qk.from_mlx(CODES, BYTES, mode="nvfp4", bits=8), "has 4 bits"),
        (lambda: qk.from_mlx(CODES, BYTES, mode="nvfp4", global_scale=[1, 2]), "2 global scales"),
        (lambda: qk.from_mlx(CODES - 1, BYTES[:, :1], mode="mxfp8"), "e4m3 weight.*NaN"),
        (lambda: qk.random_weight((2, 64), "nf4").to_mlx(), "no format of MLX"),
    ],
)
def test_refused_with_the_cause(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


def test_a_checkpoint_that_mlx_lm_wrote(mx, tmp_path):
    """With experts, a global scale for each, and other settings for some layers."""
    from mlx.utils import tree_flatten
    from mlx_lm import utils
    from mlx_lm.models import mixtral

    sizes = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 96, "num_hidden_layers": 1}
    config = sizes | {"model_type": "mixtral", "num_attention_heads": 2, "num_key_value_heads": 2}
    model = mixtral.Model(mixtral.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    special = {
        "q_proj": {"bits": 8, "group_size": 32},  # the very shapes of the default, at half the K
        "k_proj": False,
        "up_proj": {"mode": "nvfp4", "bits": 4, "group_size": 16, "global_scale": True},
        "down_proj": {"mode": "mxfp4", "bits": 4, "group_size": 32},
    }
    model, config = utils.quantize_model(
        model, config, 64, 4, quant_predicate=lambda path, _: special.get(path.split(".")[-1], True)
    )
    utils.save_model(tmp_path, model)
    utils.save_config(config, tmp_path / "config.json")

    weights, seen = qk.load(tmp_path), set()
    parts = ("scales", "biases", "global_scale")
    assert set(weights) == {n for n, _ in tree_flatten(model.parameters()) if not n.endswith(parts)}
    for path, layer in model.named_modules():
        if "scales" in layer:
            w, how = (
                weights[f"{path}.weight"],
                {k: getattr(layer, k) for k in ("mode", "bits", "group_size")},
            )
            expected = values_in_mlx(mx, layer.weight, layer.scales, layer.get("biases"), **how)
            if "global_scale" in layer:
                expected *= np.array(layer.global_scale)[:, None, None] / 2688
            np.testing.assert_allclose(w.dequantize(), expected, rtol=3e-7)
            seen.add((str(w.format), len(w.shape)))
    assert seen == {
        ("affine4g64", 2),
        ("affine8g32", 2),
        ("affine4g64", 3),
        ("nvfp4", 3),
        ("mxfp4", 3),
    }
    assert weights["model.layers.0.self_attn.k_proj.weight"].dtype == torch.bfloat16

    (tmp_path / "config.json").write_text(
        json.dumps({"quantization": {"bits": 3, "group_size": 64}})
    )
    with pytest.raises(ValueError, match=r"lm_head\.weight: .* not 3 bits"):
        qk.load(tmp_path)["lm_head.weight"]
