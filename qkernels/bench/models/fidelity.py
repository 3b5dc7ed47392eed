"""What quantizing does to a model's predictions on a text: each layer's part, and the whole."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

from qkernels.bench.models.anatomy import by_name, with_weights
from qkernels.bench.peers.pytorch import expert_by_expert
from qkernels.models.converting import quantized
from qkernels.models.layers import QuantizedEmbedding, QuantizedStack
from qkernels.models.lookup import rows
from qkernels.ops import gather_matmul, matmul
from qkernels.weight import QuantizedWeight

_LARGE = 0.1
"""Of all the weights."""
Versions = Mapping[str, Mapping[str, QuantizedWeight]]
"""Each matrix in each format."""


def _log_odds(model: Any, ids: Tensor) -> Tensor:
    return model(ids[None], use_cache=False).logits[0].float().log_softmax(-1)


def sensitivities(
    dense: Any, versions: Versions, text: Tensor, activations: str, seed: int
) -> dict[str, dict[str, float]]:
    """The KL divergence that each matrix alone would cause in each format, to second order.

    That is half the mean square of a token's output error, dotted with the gradient there of the
    log odds of tokens drawn from the model itself. So one backward pass serves every layer and
    format. The gradients come from a copy in 8 bits, which has our layers to watch.
    """
    groups = by_name(dense)
    probe = with_weights(dense, {n: quantized(groups[n][0], "q8_0") for n in versions}, "exact")
    sums: dict[str, dict[str, float]] = {name: defaultdict(float) for name in versions}

    @torch.no_grad()
    def score(name: str, layer: nn.Module, args: tuple[Tensor, ...], grad: Tensor) -> None:
        (x, *ids), weight = args, groups[name][0].dense
        if isinstance(layer, QuantizedEmbedding):
            scale = getattr(layer, "embed_scale", 1)
            exact, ours = weight[x] * scale, lambda w: rows(w, x) * scale
        elif isinstance(layer, QuantizedStack):
            exact = expert_by_expert(x, weight, *ids)
            ours = partial(gather_matmul, x, experts=ids[0], activations=activations)
        else:
            exact, ours = x @ weight.mT, partial(matmul, x, activations=activations)
        for fmt, w in versions[name].items():
            effects = ours(w).sub_(exact).mul_(grad).sum(-1, dtype=torch.float32)
            sums[name][fmt] += effects.square().sum().item() / (2 * text.numel())

    def watch(name: str, layer: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        y = y if y.requires_grad else y.requires_grad_().clone()
        y.register_hook(partial(score, name, layer, tuple(x.detach() for x in args)))
        return y

    for name in versions:
        for site in groups[name]:
            probe.get_submodule(site.layer).register_forward_hook(partial(watch, name))
    random = torch.Generator(text.device).manual_seed(seed)
    for ids in text:
        odds = _log_odds(probe, ids)
        drawn = odds.detach().exp().cumsum(-1)
        marks = torch.rand(len(ids), 1, generator=random, device=ids.device) * drawn[:, -1:]
        odds.gather(-1, torch.searchsorted(drawn, marks)).sum().backward()
    return {name: {fmt: sums[name][fmt] for fmt in versions[name]} for name in versions}


def divergence(odds: Tensor, other: Tensor) -> float:
    """KL, in nats a token, between rows of log odds."""
    return float(nn.functional.kl_div(other, odds, reduction="batchmean", log_target=True))


@torch.inference_mode()
def compare(dense: Any, models: Sequence[Any], text: Tensor) -> list[tuple[list[float], float]]:
    """Each model's KL divergence from the dense one in each window, and its perplexity."""
    found: list[list[tuple[float, float]]] = [[] for _ in models]
    for ids in text:
        reference = _log_odds(dense, ids)
        for model, results in zip(models, found, strict=True):
            odds = reference if model is dense else _log_odds(model, ids)
            surprise = float(nn.functional.nll_loss(odds[:-1], ids[1:]))
            results.append((divergence(reference, odds), surprise))
    return [([k for k, _ in r], math.exp(min(700, sum(s for _, s in r) / len(r)))) for r in found]


def calibrated(
    dense: Any, versions: Versions, text: Tensor, activations: str, seed: int
) -> dict[str, dict[str, float]]:
    """The `sensitivities`, scaled so that in each format they add up to what is measured.

    A second-order estimate can be several times off for a coarse format, and differently so for
    a head. So each large matrix is measured alone, and all the others together.
    """
    scores = sensitivities(dense, versions, text, activations, seed)
    sizes = {name: next(iter(own.values())).shape.numel() for name, own in versions.items()}
    least, parts = _LARGE * sum(sizes.values()), defaultdict(list)
    for name, own in versions.items():
        for fmt in own:
            parts[fmt, name * (sizes[name] > least)].append(name)
    models = [
        with_weights(dense, {name: versions[name][fmt] for name in names}, activations)
        for (fmt, _), names in parts.items()
    ]
    for ((fmt, _), names), (kl, _) in zip(parts.items(), compare(dense, models, text), strict=True):
        if estimate := sum(scores[name][fmt] for name in names):
            for name in names:
                scores[name][fmt] *= max(0, mean(kl)) / estimate
    return scores
