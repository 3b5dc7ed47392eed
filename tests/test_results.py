import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from samples import MACHINE, case, measurement

from qkernels import results
from qkernels.results import store
from qkernels.results.statistics import median_interval, speedup


@pytest.fixture
def place(tmp_path):
    return results.folder(tmp_path, "box", "study")


def table_of(place):
    return results.load(place.parents[1], "study")


@pytest.mark.parametrize(
    ("count", "ranks"), [(6, (1, 6)), (9, (2, 8)), (12, (3, 10)), (100, (40, 61))]
)
def test_the_interval_has_the_ranks_of_the_sign_tests_tables(count, ranks):
    assert median_interval(range(count, 0, -1)) == ((count + 1) / 2, *ranks)


def test_too_few_rounds_decide_nothing():
    assert speedup([1] * 5, [9] * 5) == (9, 0, math.inf, "inconclusive")


def test_a_contender_against_itself_is_inconclusive_and_a_real_gap_is_not():
    rng = np.random.default_rng(0)
    drift = rng.lognormal(0, 0.5, (500, 1, 12))
    races = drift * rng.lognormal(0, 0.05, (500, 2, 12))
    assert sum(speedup(a, b)[3] != "inconclusive" for a, b in races) <= 0.05 * 500
    assert {speedup(a, 1.5 * b)[3] for a, b in races} == {"faster"}
    assert {speedup(1.5 * a, b)[3] for a, b in races} == {"slower"}


def test_the_rival_is_the_fastest_vector_peer_on_the_same_work(place):
    peers = [
        case("ggml", 3),
        case("ggml-repack", 2),
        case("other format", 1.5, "q4_k"),
        case("scalar", 0.9, scalar=True),
        case("not rounding", 0.9, activations="exact"),
        case("more threads", 0.1, threads=2),
    ]
    results.save(measurement(case("dot", 1), case("lut", 3, "int4g128"), *peers), place)
    dot, lut = table_of(place).iloc[:2].itertuples()
    assert (dot.rival, dot.speedup, dot.verdict, dot.bound) == (
        "ggml-repack",
        2,
        "faster",
        "memory",
    )
    assert (dot.gb_per_s, dot.read_share, dot.limit_ms) == pytest.approx((8, 0.8, 0.8))
    assert (lut.rival, lut.speedup, lut.verdict, lut.bound) == (
        "other format",
        0.5,
        "slower",
        "arithmetic",
    )


def test_the_latest_is_shown_and_a_fuller_record_is_kept_until_one_covers_it(place):
    def save(rounds, **times):
        results.save(measurement(*(case(c, ms, rounds=rounds) for c, ms in times.items())), place)
        return sorted(table_of(place).ms), len(store.read(place / "results.json"))

    assert save(12, dot=1, ggml=2) == ([1, 2], 1)
    assert save(6, dot=5, ggml=7) == ([5, 7], 2)
    assert save(12, dot=3) == ([3, 7], 3)
    assert save(12, dot=4, ggml=6) == ([4, 6], 1)


@pytest.mark.parametrize("status", ["wrong", "failed"])
def test_a_kernel_that_has_broken_loses_its_time(place, status):
    results.save(measurement(case("mine", 1, rounds=12, guest=True)), place)
    results.save(measurement(case("mine", 0, rounds=0, guest=True, status=status)), place)
    assert table_of(place).status.tolist() == [status]


def test_writers_at_once_lose_nothing(place):
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: results.save(measurement(case("dot", 1), shape=f"{n}x32"), place),
                range(16),
            )
        )
    assert len(table_of(place)) == 16


def test_other_hardware_is_never_overwritten(place):
    results.save(measurement(case("dot", 1)), place)
    before = (place / "results.json").read_bytes()
    with pytest.raises(store.ResultsError, match="NAME="):
        results.save(measurement(case("dot", 2), machine=replace(MACHINE, threads=8)), place)
    assert (place / "results.json").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema": 1, "rec', "is damaged"),
        ("[]", "is damaged"),
        (json.dumps({"schema": 1, "records": [{}]}), "damaged at records.0.created"),
        (json.dumps({"schema": 99}), "has schema 99"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(tmp_path, place, content, message):
    results.save(measurement(case("dot", 1)), results.folder(tmp_path, "other", "study"))
    store.write_atomically(place / "results.json", content.encode())
    with pytest.raises(store.ResultsError, match=message):
        results.save(measurement(case("dot", 1)), place)
    assert (place / "results.json").read_text() == content
    with pytest.warns(UserWarning, match=f"box.*{message}"):
        assert table_of(place).machine.tolist() == ["other"]


def test_schema_1_opens_whole(place):
    """The sample stays as it is: a later schema needs a migration that passes this."""
    sample = Path(__file__).with_name("results_schema_1.json")
    place.mkdir(parents=True)
    shutil.copy(sample, place / "results.json")
    (record,) = json.loads(sample.read_text())["records"]
    stored = [case["samples"] for race in record["measurement"]["races"] for case in race]
    assert table_of(place).samples.tolist() == stored


@pytest.mark.parametrize("change", [{"samples": [0.0] * 6}, {"samples": [1.0]}, {"threads": 7}])
def test_a_file_whose_numbers_do_not_fit_together_costs_no_other(tmp_path, place, change):
    results.save(measurement(case("dot", 1)), results.folder(tmp_path, "other", "study"))
    results.save(measurement(case("dot", 1, **change), case("ggml", 2)), place)
    with pytest.warns(UserWarning, match="box.*is damaged"):
        assert table_of(place).machine.tolist() == ["other"]
