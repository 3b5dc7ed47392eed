"""What is multiplied: random blocks of a shape, or a tensor of a model."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qkernels.bench.contender import Unsupported
from qkernels.create import quantize, random_weight
from qkernels.formats import Format
from qkernels.readers import Unreachable, WeightFileError, Weights, load, locate
from qkernels.weight import CPU, QuantizedWeight

SHAPE = re.compile(r"\s*(\d+)\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d+)\s*")
STACK = re.compile(rf"\s*(\d+)\s*[xX*\N{{MULTIPLICATION SIGN}}]{SHAPE.pattern}top[- ]?(\d+)\s*")
_NOT_WEIGHTS = re.compile(r"u?int\d+|bool|complex\d+")


def quantized(dense: Tensor, fmt: Format) -> QuantizedWeight:
    """As a model's layer would be: with a global scale where the format has one."""
    return quantize(dense, fmt, global_scale=fmt.global_scale, kernel="dot")


def origin_of(model: Path, name: str) -> str:
    """Tells models apart without saying where they lie: a name, and a hash of their files' ends."""
    digest = hashlib.sha256()
    inside = (file for kind in ("safetensors", "gguf") for file in model.glob(f"[!.]*.{kind}"))
    for path in sorted(inside) if model.is_dir() else [model]:
        with path.open("rb") as file:
            digest.update(file.read(2**20))
            file.seek(max(0, path.stat().st_size - 2**20))
            digest.update(file.read())
    return f"{name} {digest.hexdigest()[:8]}"


@dataclass(frozen=True)
class Workload:
    n: int
    k: int
    path: Path | None = None
    tensor: str = ""
    hub_id: str = ""
    """What `path` was downloaded from, if it was."""
    experts: int = 0
    """With any, the weight is a stack of random ones, and each token has `topk` of them."""
    topk: int = 1
    skewed: bool = False
    """Whether an expert's share of the tokens goes as one over its rank."""
    own_inputs: bool = False
    """Whether each of a token's experts has an input of its own, as in a down projection."""

    def __str__(self) -> str:
        """As `workloads` reads it."""
        sizes = "x".join(map(str, self.shape)) + f" top {self.topk}" * bool(self.experts)
        return f"{self.hub_id or self.path}::{self.tensor}" if self.path else sizes

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts, self.n, self.k) if self.experts else (self.n, self.k)

    @property
    def label(self) -> str:
        if self.experts:
            return str(self) + " down" * self.own_inputs + " skewed" * self.skewed
        return f"{self.n}x{self.k} {self.tensor}".strip()

    def as_stack(self, experts: int, topk: int) -> "Workload":
        """Random experts of this one's size."""
        return Workload(self.n, self.k, experts=experts, topk=min(topk, experts))

    def inputs(self, tokens: int, seed: int) -> tuple[Tensor, Tensor | None]:
        """x in float32, and for a stack each token's experts, which differ."""
        random = torch.Generator().manual_seed(seed)
        x = torch.randn(tokens, *[self.topk] * self.own_inputs, self.k, generator=random)
        if not self.experts:
            return x, None
        odds = torch.arange(1.0, self.experts + 1) ** -float(self.skewed)
        return x, odds.expand(tokens, -1).multinomial(self.topk, generator=random)

    def _own(self) -> QuantizedWeight | None:
        if self.path and (model := load(self.path)).info(self.tensor).quantized:
            w = model[self.tensor]
            return w if isinstance(w, QuantizedWeight) else None
        return None

    @property
    def own_formats(self) -> list[str]:
        """The format that the model holds this tensor in, if it is one of ours."""
        return [w.format.key] if (w := self._own()) else []

    def origin(self) -> str:
        return origin_of(self.path, self.hub_id or self.path.name) if self.path else "random"

    def dense(self, seed: int) -> Tensor:
        """float32: the model's values, or normal ones of a trained layer's size."""
        if self.path:
            return load(self.path).dequantize(self.tensor)
        return torch.randn(self.n, self.k, generator=torch.Generator().manual_seed(seed)).mul_(0.02)

    def _random(self, fmt: Format, seed: int, device: torch.device) -> QuantizedWeight:
        """Each expert has a global scale of its own, if the format has one."""
        kernel = "dot" if device.type == "cpu" else "triton"
        w = random_weight(self.shape, fmt, seed=seed, kernel=kernel)
        if self.experts and fmt.global_scale:
            for matrix, scale in zip(w.data, torch.linspace(0.5, 1.5, self.experts), strict=True):
                w.layout.shared(matrix, self.k)["global_scale"].fill_(scale)
        return QuantizedWeight(w.data.to(device), w.layout, w.shape)

    def weight(self, fmt: Format, seed: int, device: torch.device = CPU) -> QuantizedWeight:
        try:
            fmt.check_k(self.k)
            if not self.path:
                return self._random(fmt, seed, device)
            own = self._own()
            return (own if own and own.format == fmt else quantized(self.dense(seed), fmt)).to(
                device
            )
        except ValueError as error:
            raise Unsupported(str(error).replace(f"{self.path}: ", "")) from error


def _matrices(model: Weights, wanted: str) -> dict[object, tuple[int, int, str]]:
    """The first of each shape and type. A tensor that is named must be readable."""
    found: dict[object, tuple[int, int, str]] = {}
    for name in filter(lambda name: wanted in ("", name), model):
        with suppress(*[WeightFileError] * (not wanted)):
            info = model.info(name)
            if len(info.shape) == 2 and all(info.shape) and not _NOT_WEIGHTS.fullmatch(info.type):
                found.setdefault((info.shape, info.type), (info.shape[0], info.shape[1], name))
    return found


def workloads(spec: str, root: Path) -> list[Workload]:
    """From "NxK", "ExNxK top T", "model::tensor", or a model: anything that `load` takes."""
    if match := STACK.fullmatch(spec):
        experts, n, k, topk = map(int, match.groups())
        if not n or not k or not 0 < topk <= experts:
            raise ValueError(f"{spec} is empty, or a token has more experts than there are")
        return [Workload(n, k, experts=experts, topk=topk)]
    if match := SHAPE.fullmatch(spec):
        n, k = map(int, match.groups())
        if not n or not k:
            raise ValueError(f"{spec} is empty")
        return [Workload(n, k)]
    name, _, wanted = spec.strip().partition("::")
    try:
        path = locate(name, root=root).absolute()
        found = _matrices(load(path), wanted)
    except Unreachable:
        raise
    except FileNotFoundError:
        raise ValueError(
            f"{spec!r} is neither a shape like 4096x4096 nor a model's file, folder or Hub id"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror or error}") from error
    if not found:
        raise ValueError(f"{path} has no readable two-dimensional weight {wanted}".strip())
    hub_id = "" if (root / Path(name).expanduser()).exists() else name
    return [Workload(n, k, path, tensor, hub_id) for n, k, tensor in found.values()]
