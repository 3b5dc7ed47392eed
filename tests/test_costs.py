"""How a product of many tokens is cut up, and what the cost model makes of the stored results."""

from itertools import product
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
import torch
from numerics import DTYPES, SAMPLE

import qkernels as qk
from qkernels.bench import Unsupported
from qkernels.bench.registry import CONTENDERS
from qkernels.kernels.gpu import configs, costs, tilings
from qkernels.kernels.gpu.configs import GPUS, Problem

ROOT, H100 = Path(__file__).parents[1], GPUS["sm_90"]
SHAPES = [(576, 1536), (4096, 4096), (11008, 4096), (5120, 13824), (151936, 2560)]


def test_the_prices_explain_the_stored_timings(monkeypatch):
    """If this fails after a campaign, copy the notebook's fitted prices into costs.py."""
    monkeypatch.chdir(ROOT)
    found = {}
    for cell in nbformat.read("notebooks/cost_model.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, found)
    errors = (found["cases"].estimate / found["cases"].us - 1).abs()
    assert len(errors) > 100
    assert errors.median() < 0.07
    assert errors.max() < 0.3
    assert found["fitted"].to_dict() == pytest.approx(costs.PRICES, rel=0.02)


@pytest.mark.parametrize("gpu", ["sm_90", "sm_89"])
def test_partial_sums_never_take_more_bytes_than_the_weight(gpu):
    split = 0
    for name, (n, k), m in product(SAMPLE[:8], SHAPES, (1, 9, 17, 100, 129, 300, 512, 700, 3000)):
        w_bytes = qk.random_weight((32, k), name, kernel="triton").nbytes * n / 32
        p = Problem(qk.get_format(name), torch.half, configs.token_class(m), n, k)
        for config in tilings.candidates(p, GPUS[gpu]):
            if config.splits > 1:
                whole = (
                    0 if config.kernel == "decode" else costs.whole_blocks(p, config, m, GPUS[gpu])
                )
                parts = 4 * config.splits * m * max(0, n - whole * config.block_n)
                assert parts <= w_bytes, (p, m, config)
                split += parts > 0
    assert split > 100


def test_only_the_last_wave_is_split():
    """172 tiles on 132 multiprocessors: 132 are whole, and the other 40 make 120 parts."""
    p = Problem(qk.get_format("q4_0"), torch.half, 256, 11008, 4096)
    config = tilings.default(p, H100)
    assert (config.block_m, config.block_n, config.splits) == (128, 128, 3)
    assert costs.whole_blocks(p, config, 256, H100) == 66


@pytest.mark.parametrize("dtype", DTYPES)
def test_dequantizing_first_is_for_long_prompts_and_sooner_for_costly_formats(dtype):
    def first_dense(name):
        problems = (Problem(qk.get_format(name), dtype, 2**i, 8192, 8192) for i in range(14))
        return next((p.m for p in problems if tilings.default(p, H100) == tilings.DEQUANTIZE), 0)

    if dtype is torch.float32:
        assert first_dense("q2_k") == 0
    else:
        assert 128 < first_dense("q2_k") < first_dense("int4g128") <= 2048


def test_a_gpu_before_ampere_is_refused_by_name(monkeypatch):
    t4 = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: t4)
    w = SimpleNamespace(device=torch.device("cuda:0"))
    with pytest.raises(ValueError, match=r"sm_80 \(Ampere\) or newer, and Tesla T4 is sm_75"):
        configs.gpu_of(w.device)
    with pytest.raises(Unsupported, match="Tesla T4"):
        CONTENDERS["triton"].prepare(w)
