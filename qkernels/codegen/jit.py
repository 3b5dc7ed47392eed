"""IR in, callable machine code out, through a cache on disk."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import llvmlite
from llvmlite import binding, ir
from platformdirs import user_cache_path
from torch import Tensor

from qkernels.codegen.isa import Isa

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a child could inherit it held, by a thread that it lacks
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

# Read now, so that an edit made later cannot put this process's code under the new key.
_PACKAGE = Path(__file__).parents[1]
_GENERATORS = ("codegen/*.py", "formats/**/*.py", "kernels/layout.py", "kernels/cpu/*.py")
_SOURCES = hashlib.sha256(
    b"".join(file.read_bytes() for where in _GENERATORS for file in sorted(_PACKAGE.glob(where)))
).digest()


def cache_folder() -> Path:
    return Path(os.environ.get("QKERNELS_CACHE") or user_cache_path("qkernels"))


def target_machine(isa: Isa, triple: str | None = None) -> binding.TargetMachine:
    """The architecture's baseline plus the ISA's features, so the code is the same on any CPU."""
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(features=features, opt=2, jit=True)


def optimised(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Clean-ups only: the generator has chosen the vectors, the unrolling and the order."""
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return module


def _object_code(generate: Callable[[], ir.Module], variant: object, isa: Isa) -> bytes:
    """The key is all that the code depends on, and a checksum guards against a damaged file."""
    machine = target_machine(isa)
    key = hashlib.sha256(
        _SOURCES + repr((variant, isa, machine.triple, llvmlite.__version__)).encode()
    )
    path = cache_folder() / key.hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code: bytes = machine.emit_object(optimised(str(generate()), machine))
    with suppress(OSError):  # without a writable cache, each process compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(path)
    return code


def compile_function(
    generate: Callable[[], ir.Module], variant: object, isa: Isa, parameters: int
) -> Callable[..., int]:
    """The generated function "main". It takes integers, addresses and bytes, and releases the GIL.

    `repr(variant)` tells this module apart from every other that this package generates.
    """
    with _lock:
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(isa))
        engine.add_object_file(
            binding.ObjectFileRef.from_data(_object_code(generate, variant, isa))
        )
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * parameters)
        main = signature(address := engine.get_function_address("main"))
    vars(main).update(engine=engine, address=address)  # the engine owns the code
    return main


def address_of(main: Callable[..., int]) -> int:
    """For generated code to call it. That holds as long as `main` lives."""
    return vars(main)["address"]


def pointer(tensor: Tensor) -> int:
    """For generated code. A subclass, or a tensor whose storage was freed, may have no memory."""
    address = tensor.data_ptr()
    if not tensor.is_cpu or (
        address == tensor.storage_offset() * tensor.itemsize and tensor.numel()
    ):
        raise ValueError(f"this {type(tensor).__name__} has no values in the CPU's memory")
    return address
