"""The Triton kernel compiles for real GPUs. The other tests run it, interpreted if need be."""

import json
import os
import subprocess
import sys
from itertools import cycle, product
from pathlib import Path

import pytest
from numerics import EVERY, SAMPLE

pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89, the least since sm_80


@pytest.mark.parametrize("arch", [80, 90])
def test_compiles_to_tensor_core_code_without_spills(arch, request):
    names = EVERY if request.config.option.all_formats else SAMPLE
    variants = list(product(["float16", "bfloat16", "float32"], [1, 16, 64]))
    cases = [(name, *variant) for name, variant in zip(names, cycle(variants))]
    cases += [("q4_0", *variant) for variant in variants]
    command = [sys.executable, Path(__file__).with_name("offline.py"), json.dumps([arch, cases])]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    results = json.loads(output)
    assert len(results) == len(cases)
    for result in results:
        assert result["tensor_core_steps"] > 0, result
        assert result["spills"] == result["atomics"] == 0, result
        assert result["shared"] <= SHARED_MEMORY, result
