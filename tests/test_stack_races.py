"""Races on a stack of experts."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_gather import assert_right

import qkernels as qk
from qkernels import bench
from qkernels.bench.cases import Settings
from qkernels.bench.entrant import Input
from qkernels.bench.race import race
from qkernels.bench.registry import CONTENDERS
from qkernels.bench.workload import workloads

STACK = bench.Workload(64, 128, experts=8, topk=2)


def run(contenders, workload=STACK, fmt="q4_0"):
    settings = Settings("cpu", {1: (1,), 9: (1,)}, 2, 2, "hot", 0, probe=False)
    return race(bench.entries(contenders, [fmt], [1, 9]), workload, settings)[0]


@pytest.mark.parametrize("own_inputs", [False, True])
@pytest.mark.parametrize(
    ("peer", "name"),
    [
        *(("ggml", name) for name in ("q4_0", "nvfp4")),
        *(("ggml-cuda", name) for name in ("mxfp4", "nvfp4")),  # on ggml's CPU backend
        ("ggml-repack", "q4_0"),
        ("dense-loop", "mxfp8"),
        ("dense-grouped", "mxfp8"),
    ],
)
def test_the_peers_gather_the_same_product(request, peer, name, own_inputs):
    if peer.startswith("ggml"):
        request.getfixturevalue("ggml")
    workload = replace(STACK, own_inputs=own_inputs)
    w, (x, ids) = workload.weight(qk.get_format(name), 0), workload.inputs(3, 0)
    assert name != "nvfp4" or len(w.global_scale.unique()) == 8
    try:
        call = CONTENDERS[peer].prepare(w)
    except bench.Unsupported as reason:
        pytest.skip(str(reason))
    routings = Input.of(x, ids, 8).routings
    for experts in routings[:1] if peer == "ggml-cuda" else routings:
        y = call(x, experts=routings if peer == "ggml-cuda" else experts)
        assert_right(y, x, w, experts, CONTENDERS[peer].activations)


def test_a_wrong_expert_fails_and_only_the_experts_in_use_count_as_bytes():
    def neighbour(x, w, experts):
        return qk.gather_matmul(x, w, (experts + 1) % 8)

    ours, wrong, plain, *_ = run(["dot", bench.Contender.of(neighbour, stacks=True), "torch-int4"])
    assert (ours.status, wrong.status, plain.status) == ("timed", "wrong", "skipped")
    assert ours.bytes == 2 * 64 * 128 // 32 * 18 + 4 * (128 + 2 * 64)


@pytest.mark.parametrize("tokens", [1, 3, 50])
def test_successive_routings_read_every_expert_in_the_same_pattern(tokens):
    x, ids = replace(STACK, experts=30, skewed=True).inputs(tokens, 0)
    routings = Input.of(x, ids, 30).routings
    assert torch.equal(routings[0], ids)
    assert len(routings.unique()) == 30
    pattern = ids.flatten()[:, None] == ids.flatten()
    assert all(torch.equal(r.flatten()[:, None] == r.flatten(), pattern) for r in routings)


def test_routing_is_even_or_skewed_and_a_tokens_experts_differ():
    even, skewed = (replace(STACK, skewed=s).inputs(4000, 0)[1] for s in (False, True))
    assert even.flatten().bincount().sub(1000).abs().max() < 120
    assert skewed.flatten().bincount()[0] > 4 * skewed.flatten().bincount()[-1]
    assert (skewed[:, 0] != skewed[:, 1]).all()


def test_being_wrong_at_one_m_costs_only_that_case():
    def late(x, w, experts):
        return qk.gather_matmul(x, w, experts) * (len(x) > 1)

    assert [case.status for case in run([bench.Contender.of(late, stacks=True)])] == [
        "wrong",
        "timed",
    ]


@pytest.mark.parametrize("spec", ["8x64x128 top 2", " 8 x 64 X 128 top-2", "8x64x128top2"])
def test_a_stack_as_people_write_it(spec):
    assert workloads(spec, Path()) == workloads(str(STACK), Path()) == [STACK]


def test_a_token_cannot_have_more_experts_than_there_are():
    with pytest.raises(ValueError, match="more experts than there are"):
        workloads("2x64x128 top 3", Path())
