"""Wrote the checkpoints here, with auto-gptq 0.7.1, GPTQModel 7.7.0 and AutoAWQ 0.2.9.

Those cannot be installed beside the pinned torch, so their output is kept. Each checkpoint also
holds `layer.expected`: the values that were given to the tool to pack. With the three installed
without their dependencies, run this from `tests/` as `python -m checkpoints.write`.
"""

import json
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import torch
from files import write_checkpoint

HERE, N, K, GROUP = Path(__file__).parent, 32, 64, 32


def inside(package, module):
    """Their packages import models that transformers no longer has."""
    sys.modules[package] = module_from_spec(find_spec(package))
    return import_module(f"{package}.{module}")


def problem(bits, lowest_zero, shuffled):
    groups = (torch.randperm(K) if shuffled else torch.arange(K)).int() // GROUP
    scales = (torch.rand(N, K // GROUP) + 0.5).div(64).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    zeros[::3] = lowest_zero
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = (torch.randint(2**bits, (N, K)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros, groups


def save(name, module, linear, **config):
    tensors = module.state_dict() | {"expected": linear.weight.data}
    write_checkpoint(HERE / name, tensors | {"scales": tensors["scales"].half()}, **config)


def main():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    torch.manual_seed(0)
    old = inside("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
    for bits in (2, 3, 4, 8):  # it cannot store a zero point of 0
        given, module = problem(bits, 1, bits == 3), old(bits, GROUP, K, N, False)
        module.pack(*given)
        settings = {"bits": bits, "group_size": GROUP, "desc_act": bits == 3, "sym": False}
        save(f"autogptq-{bits}", module, given[0], quant_method="gptq", **settings)

    for name, bits in (("v1", 4), ("v1-3", 3), ("v2", 4)):
        given = problem(bits, 0, True)
        settings = {"bits": bits, "group_size": GROUP, "desc_act": True, "sym": False}
        module = TorchLinear(**settings, in_features=K, out_features=N, bias=False)
        module.pack(*given)
        config = QuantizeConfig(**settings, format="gptq_v2" if name == "v2" else "gptq")
        if name != "v2":
            convert_gptq_v2_to_v1_format_module(module, config)
        written = json.loads(json.dumps(config.to_dict(), default=str))
        written["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}  # as its `save` records
        save(f"gptqmodel-{name}", module, given[0], **written)

    linear, scales, zeros, _ = problem(4, 0, False)
    gemm = inside("awq", "modules.linear.gemm").WQLinear_GEMM
    module = gemm.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    settings = {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    save("autoawq", module, linear, quant_method="awq", **settings)


if __name__ == "__main__":
    main()
