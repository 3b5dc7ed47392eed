"""A round on busy cores is run again, and what stays disturbed reaches no finding."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from samples import case, measurement

from qkernels import plots
from qkernels.bench import stopwatch
from qkernels.results.table import table_of


def scripted(samples, waits=()):
    """The rounds that are kept of four, whether those are disturbed, and how many ran."""
    timer, samples, waits = SimpleNamespace(samples=[], waits=[]), iter(samples), iter(waits)

    def turn():
        timer.samples.append(next(samples, 1))
        timer.waits.append(next(waits, 0))

    kept = stopwatch.calmest_rounds([turn], 4, [timer])
    return kept, stopwatch.is_disturbed(timer, kept), len(timer.samples)


@pytest.mark.parametrize(
    ("samples", "waits", "expected"),
    [
        ([1, 1.5, 2, 1], [], ([0, 1, 2, 3], False, 4)),
        ([1, 275, 1, 1], [], ([0, 2, 3, 4], False, 5)),
        ([275, 275, 275, 1], [], ([3, 4, 5, 6], False, 7)),
        ([], [0, 0, 0.5, 0], ([0, 1, 3, 4], False, 5)),
        ([275] * 8, [0.9] * 8, ([0, 1, 2, 3], True, 8)),
    ],
)
def test_a_disturbed_round_is_run_again_for_a_while(samples, waits, expected):
    assert scripted(samples, waits) == expected


@pytest.mark.skipif(not stopwatch._waited(), reason="the system does not say how long we waited")
def test_a_shared_core_is_noticed():
    cores, y = os.sched_getaffinity(0), torch.ones(1)
    spin = f"import os; os.sched_setaffinity(0, [{min(cores)}]); print(flush=True)\nwhile 1: pass"
    rivals = [subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) for _ in "ab"]
    try:
        for rival in rivals:
            rival.stdout.readline()
        os.sched_setaffinity(0, [min(cores)])
        lane = stopwatch.Lane([lambda _: sum(range(2_000_000)) and y], y, own_threads=False)
        kept = stopwatch.calmest_rounds([lane.turn], 2, [lane])
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.communicate()
    assert stopwatch.is_disturbed(lane, kept)


def test_only_a_working_threads_wait_counts(tmp_path, monkeypatch):
    def set_waits(worker, watchdog):
        for name, line in {"1": f"5000000 {worker} 9", "2": f"12000 {watchdog} 1"}.items():
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "schedstat").write_text(line)

    monkeypatch.setattr(stopwatch, "_THREADS", tmp_path)
    waits = []
    for after in [(0, 10**12), (10**12, 0)]:
        set_waits(0, 0)
        with stopwatch.watching(waits):
            set_waits(*after)
    assert waits[0] == 0 < waits[1]


@pytest.mark.parametrize("who", ["dot", "ggml"])
def test_a_disturbed_case_is_in_no_ratio_and_no_figure(who):
    busy = [case(name, 275, m=2, disturbed=name == who) for name in ("dot", "ggml")]
    table = table_of([measurement(case("dot", 1), case("ggml", 2), *busy)], "box")
    (sentence,) = plots.over_peers(table, ["dot"])
    assert sentence.startswith("At M=1, qkernels is 2.00x")
    assert table.left_out.dropna().tolist() == ["the machine was busy"]
    assert plots.caveats(table).contender.tolist() == [who]
    drawn = [y for line in plots.time_by_tokens(table).axes[0].lines for y in line.get_ydata()]
    assert drawn.count(275e3) == 1
