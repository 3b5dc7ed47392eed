"""A model's time in any formats, from its config alone.

A stand-in is timed: the whole model, with random weights in one format. For a large model its
matrices keep only a share of their rows. A prediction is that time, less the stand-in's matmuls,
plus those that are asked about, each as a race of its shape measured it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from qkernels.bench.cases import Entry
from qkernels.bench.machine import check_fits
from qkernels.bench.models.anatomy import Matrix, with_weights
from qkernels.bench.models.harness import IDS, Course, generate
from qkernels.bench.registry import ours_for
from qkernels.bench.supervisor import Measurement, measure
from qkernels.bench.workload import Workload
from qkernels.create import random_weight
from qkernels.formats import Format
from qkernels.models.layers import QuantizedEmbedding

STAND_IN_WEIGHTS = 2**29
RACED_WEIGHTS = 2**26
"""A larger matrix or stack races in part. From here on, time is in proportion to size."""
PROMPT, TOKEN = 0, 1


def _rows(n: int, share: float) -> int:
    return min(n, max(1, round(n * share / IDS)) * IDS)


def _padded(n: int, module: nn.Module, args: object, y: Tensor) -> Tensor:
    return nn.functional.pad(y, (0, n - y.shape[-1]))


def _stand_in(skeleton: Any, found: Sequence[Matrix], fmt: Format, course: Course) -> Any:
    share = STAND_IN_WEIGHTS / sum(matrix.shape.numel() for matrix in found)
    made = cache(lambda shape: random_weight(shape, fmt, seed=course.seed).to(course.device))
    cut = {m.name: (*m.shape[:-2], _rows(m.shape[-2], share), m.shape[-1]) for m in found}
    model = with_weights(skeleton, {n: made(s).clone() for n, s in cut.items()}, course.activations)
    rest = {id(p): p for p in model.parameters()}
    check_fits(sum(p.nbytes for p in rest.values()), course.device, "what cannot be quantized")
    real = {
        key: torch.randn_like(p, device="cpu") / 50
        if p.ndim > 1
        else torch.ones_like(p, device="cpu")
        for key, p in rest.items()
    }
    for module in model.modules():
        for name, p in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(real[id(p)], False))
    for matrix in found:
        for layer in map(model.get_submodule, matrix.layers):
            n, rows = matrix.shape[-2], cut[matrix.name][-2]
            if rows < n and not isinstance(layer, QuantizedEmbedding):
                layer.register_forward_hook(partial(_padded, n))
                if getattr(layer, "bias", None) is not None:
                    layer.bias = nn.Parameter(layer.bias[:rows], False)
    return model.to(course.device)


class Predictor:
    def __init__(
        self,
        skeleton: Any,
        found: Sequence[Matrix],
        formats: Sequence[Format],
        fitted: Format,
        course: Course,
    ) -> None:
        self.matrices, self.fitted, self.course = found, fitted, course
        self.stand_in = _stand_in(skeleton, found, fitted, course)
        self.calls = self._watch()
        self.races: list[Measurement] = []
        self._seconds: dict[tuple[Workload, int, str], float] = {}
        sizes = defaultdict(set)
        for calls in self.calls.values():
            for workload, m in calls:
                sizes[workload].add(m)
        for workload, tokens in sizes.items():
            self._race(workload, tokens, [*dict.fromkeys([*formats, fitted])])

    def _watch(self) -> dict[tuple[str, int], list[tuple[Workload, int]]]:
        """Each matrix's products in each phase. A head sees only a prompt's last token."""
        calls, phase = defaultdict(list), [PROMPT]

        def seen(matrix: Matrix, _: nn.Module, args: tuple[Tensor, ...]) -> None:
            (x, *ids), (n, k) = args, matrix.shape[-2:]
            workload, m = Workload(n, k), x.shape[:-1].numel()
            if ids:
                m, topk = ids[0].shape
                workload = Workload(n, k, experts=matrix.shape[0], topk=topk, own_inputs=x.ndim > 2)
            calls[matrix.name, phase[0]].append((workload, m))

        layers = ((m, self.stand_in.get_submodule(p)) for m in self.matrices for p in m.layers)
        hooks = [
            layer.register_forward_pre_hook(partial(seen, matrix))
            for matrix, layer in layers
            if not isinstance(layer, QuantizedEmbedding)
        ]
        generate(self.stand_in, replace(self.course, tokens=1), lambda _: phase.insert(0, TOKEN))
        for hook in hooks:
            hook.remove()
        return dict(calls)

    def _race(self, whole: Workload, sizes: set[int], formats: Sequence[Format]) -> None:
        """A stack keeps some experts, with as many tokens for each; and then some of their rows."""
        course, most = self.course, RACED_WEIGHTS // (whole.n * whole.k)
        experts = min(whole.experts, max(2 * whole.topk, most))
        n = _rows(whole.n, RACED_WEIGHTS / (max(1, experts) * whole.n * whole.k))
        raced = {m: math.ceil(m * experts / whole.experts) if experts else m for m in sizes}
        field = [
            Entry(
                ours_for(fmt, torch.device(course.device), course.activations),
                *(fmt, course.dtype, tuple(sorted(set(raced.values())))),
            )
            for fmt in formats
            if not whole.k % fmt.block
        ]
        threads, rounds = [course.threads or "all"], course.rounds
        done = measure(
            field,
            replace(whole, n=n, experts=experts),
            device=course.device,
            threads=threads,
            batch_threads=threads,
            rounds=rounds,
            batch_rounds=rounds,
            seed=course.seed,
            isolated=False,
        )
        self.races.append(done)
        for case in (case for race in done.races for case in race):
            if case.status != "timed":
                raise RuntimeError(f"{case.format} on {done.shape}: {case.status}: {case.reason}")
            seconds = median(case.eager_samples or case.samples) * whole.n / n
            for m in (m for m in sizes if raced[m] == case.m):
                self._seconds[whole, m, case.format] = seconds * m / case.m

    def seconds(self, matrix: Matrix, fmt: Format, phase: int) -> float:
        calls = self.calls.get((matrix.name, phase), ())
        return sum(self._seconds[workload, m, fmt.key] for workload, m in calls)

    def used(self, matrix: Matrix) -> float:
        """The share of a matrix that one token multiplies by."""
        calls = self.calls.get((matrix.name, TOKEN), ())
        return sum(w.topk / w.experts if w.experts else 1 for w, _ in calls)

    def rest(self, measured: float, phase: int) -> float:
        """What is no matmul, of the seconds that the stand-in was measured to take."""
        for matrix in self.matrices:
            rows = self.stand_in.get_submodule(matrix.layers[0]).held.w.shape[-2]
            measured -= self.seconds(matrix, self.fitted, phase) * rows / matrix.shape[-2]
        return max(0, measured)
