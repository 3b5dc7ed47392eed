"""The model budget's measurements: a token's time in parts, beside a dense model and llama.cpp."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from qkernels.bench.contender import Unsupported
from qkernels.bench.machine import check_fits
from qkernels.bench.models import harness, meter
from qkernels.bench.models.anatomy import by_name, matrices_of, with_weights
from qkernels.bench.models.facts import DENSE, ModelFacts, Variant
from qkernels.bench.models.fidelity import divergence
from qkernels.bench.models.harness import Course, Runner, generate
from qkernels.bench.peers import llama
from qkernels.bench.sharing import alone_on
from qkernels.bench.stopwatch import short
from qkernels.bench.supervisor import Measurement
from qkernels.bench.workload import origin_of
from qkernels.formats import get_format
from qkernels.models import gguf_models, summary
from qkernels.models.converting import quantized
from qkernels.models.filling import fill
from qkernels.models.layers import Projection, QuantizedStack
from qkernels.models.loading import Source
from qkernels.models.sites import sites

MOST_KL = 0.1
"""Between llama.cpp's predictions and ours. Past it, the two are not running the same model."""
_Pair = tuple[dict[str, Any], list[str]]
"""The dense model and ours, by their names; and notes."""


def _read(model: Any, course: Course) -> tuple[list[nn.Module], int, int]:
    """The modules that multiply, and the weights and the bytes that they read for one token."""
    held: dict[nn.Module, list[Any]] = defaultdict(list)
    for site in sites(model):
        if site.multiplies:
            held[site.module].append(site.parameter)
    for layer in model.modules():
        if isinstance(layer, Projection | QuantizedStack):
            held[layer].append(layer.held.w)
    totals = torch.zeros(2, 2, dtype=torch.float64)
    phase = [0]

    def count(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        for w in held[module]:
            share = args[1].numel() / w.shape[0] if len(w.shape) == 3 else 1
            totals[phase[0]] += share * torch.tensor([w.shape.numel(), w.nbytes])

    with ExitStack() as stack:
        for module in held:
            stack.enter_context(module.register_forward_pre_hook(count))
        generate(model, replace(course, tokens=1), lambda _: phase.insert(0, 1))
    return list(held), round(totals[1, 0].item()), round(totals[1, 1].item())


def _loaded(source: Source, activations: str) -> tuple[Any, int]:
    """The model as its checkpoint has it, and the bytes that it would take dense."""
    source.check_runs()
    model = source.skeleton()
    size = sum(p.nbytes for p in model.parameters())
    check_fits(size / 4 if source.quantized else 1.5 * size, "cpu", source.name)
    fill(model, source.weights(), activations)
    return model, size


def _pairs(
    source: Source, model: Any, size: int, formats: Sequence[str], course: Course
) -> Iterator[_Pair]:
    """A quantized checkpoint runs as it is. The dense model has its values, if it fits."""
    if not (own := Counter(summary(model).formats.values())):
        groups = by_name(model)
        for fmt in map(get_format, formats):
            choices = [fmt, get_format("q8_0")]
            chosen = {m.name: m.options(choices)[0] for m in matrices_of(model, choices)}
            others = sum(other != fmt for other in chosen.values())
            note = f"{others} of {len(chosen)} matrices are q8_0: {fmt} does not fit their K."
            weights = {name: quantized(groups[name][0], own) for name, own in chosen.items()}
            ours = with_weights(model, weights, course.activations)
            yield {DENSE: model, fmt.key: ours}, [note] * bool(others)
        return
    models = {"+".join(name for name, _ in own.most_common()): model}
    try:
        check_fits(1.2 * size, "cpu", "the dense model")
    except ValueError as error:
        yield models, [f"The dense model was not run: {error}."]
    else:
        fill(dense := source.skeleton(), source.weights(), None)
        yield {DENSE: dense} | models, []


def _llama(stack: ExitStack, source: Source, model: Any, ours: Runner, course: Course) -> Runner:
    """On the user's GGUF file, or on one that is written with our very blocks."""
    ids, path = course.ids[:-1], source.path
    case = replace(ours.case, contender="llama.cpp", ours=False, activations="int8", detail="")
    try:
        if not source.is_gguf:
            path = Path(stack.enter_context(TemporaryDirectory()), "model.gguf")
            gguf_models.write(model, path)
        peer = stack.enter_context(llama.running(path, len(ids), course.threads))
        theirs = peer.logits(ids.tolist(), course.prompt).log_softmax(-1)
    except (Unsupported, ValueError) as reason:
        return Runner(replace(case, status="skipped", reason=str(reason)))
    with torch.inference_mode():
        kl = divergence(model(ids[None]).logits[0, course.prompt - 1 :].log_softmax(-1), theirs)
    detail = f"{peer.detail}; its predictions are {kl:.1e} nats from ours"
    if not kl <= MOST_KL:
        return Runner(replace(case, status="wrong", reason=detail))
    return Runner(replace(case, detail=detail), partial(peer.times, ids.tolist(), course.prompt))


def _budget(
    source: Source, models: dict[str, Any], notes: list[str], course: Course
) -> Measurement:
    runners, variants, metering = [], [], []
    for name, model in models.items():
        matmuls, weights, nbytes = _read(model, course)
        contender = "dense-float32" if name == DENSE else "qkernels"
        run = partial(generate, model, course)
        detail = f"transformers' generate, {model.config._attn_implementation} attention"
        runners.append(Runner.of(contender, name, course, run, bytes=nbytes, detail=detail))
        held = summary(model)
        variants.append(Variant(name, held.quantized_bytes + held.dense_bytes))

        def turn(model: Any = model, parts: Any = variants[-1].split, own: Any = matmuls) -> None:
            for part, seconds in meter.split(model, set(own), course).items():
                parts.setdefault(part, []).append(short(seconds))

        metering.append(turn)
    with ExitStack() as stack:
        runners.append(_llama(stack, source, model, runners[-1], course))
        facts = ModelFacts(source.name, course.prompt, course.tokens, variants, notes=notes)
        origin = origin_of(source.path, source.name)
        return harness.race(runners, course, facts, origin, weights, metering)


@alone_on("cpu")
def token_budgets(source: Source, formats: Sequence[str], course: Course) -> list[Measurement]:
    """On a CPU. A dense checkpoint is quantized to each format in turn."""
    course.check(source.config)
    try:
        model, size = _loaded(source, course.activations)
    except (OSError, ValueError) as error:
        skipped = Runner.of("qkernels", "", course, status="skipped", reason=source.reason(error))
        note = f"{source.name} was not run: {skipped.case.reason}."
        facts = ModelFacts(source.name, course.prompt, course.tokens, [], notes=[note])
        return [harness.race([skipped], course, facts, origin_of(source.path, source.name), 0)]
    return [_budget(source, *pair, course) for pair in _pairs(source, model, size, formats, course)]
