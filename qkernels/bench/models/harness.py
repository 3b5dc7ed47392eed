"""One way to time every model: a prompt and then single tokens, in turns with the others."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from qkernels.bench.cases import Case
from qkernels.bench.limits import Prober
from qkernels.bench.machine import describe, versions
from qkernels.bench.models.facts import ModelFacts
from qkernels.bench.sharing import using
from qkernels.bench.stopwatch import (
    SETTLE_SECONDS,
    calmest_rounds,
    is_disturbed,
    short,
    taken,
    torch_threads,
    wait_for,
    watching,
)
from qkernels.bench.supervisor import Measurement

IDS = 32
"""Every model is fed the same tokens, below this: its own would differ from format to format."""
Times = tuple[float, float]
"""Seconds for the prompt, and for each token after it."""


@dataclass(frozen=True)
class Course:
    device: str
    threads: int
    prompt: int
    tokens: int
    rounds: int
    activations: str
    seed: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else torch.bfloat16

    @property
    def ids(self) -> Tensor:
        random = torch.Generator().manual_seed(self.seed)
        return torch.randint(IDS, (self.prompt + self.tokens + 1,), generator=random)

    def check(self, config: Any) -> None:
        most = getattr(config.get_text_config(), "max_position_embeddings", None)
        if most and len(self.ids) > most:
            sizes = f"a prompt of {self.prompt} and {self.tokens + 1} more tokens"
            raise ValueError(f"{sizes} do not fit the model's context of {most}")


def generate(model: Any, course: Course, each: Callable[[int], None] = lambda _: None) -> Times:
    """Through `model.generate`. `each` is told the number of every token as its logits arrive."""
    ids, stamps = course.ids, list[float]()
    prompt, forced = ids[None, : course.prompt].to(course.device), ids[course.prompt :].tolist()
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=course.tokens + 1, do_sample=False, use_cache=True
    )

    def stamp(_: Tensor, scores: Tensor) -> Tensor:
        scores[0, forced[len(stamps)]] = torch.inf
        wait_for(scores)
        each(len(stamps))
        stamps.append(time.perf_counter())
        return scores

    with torch.inference_mode():
        start = time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[stamp])
    return stamps[0] - start, (stamps[-1] - stamps[0]) / course.tokens


@dataclass
class Runner:
    """`case` says who it is. With a reason there, it is not run."""

    case: Case
    run: Callable[[], Times] = lambda: (0, 0)
    prompts: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    """Seconds a token."""
    waits: list[float] = field(default_factory=list)

    @classmethod
    def of(
        cls, contender: str, name: str, course: Course, run: Any = None, **more: Any
    ) -> "Runner":
        dense, dtype = contender.startswith("dense"), str(course.dtype).removeprefix("torch.")
        ours, activations = (
            contender in ("qkernels", "stand-in"),
            "exact" if dense else course.activations,
        )
        case = Case(contender, ours, activations, name, 0, dtype, 1, course.threads)
        return cls(replace(case, **more), run)

    def turn(self) -> None:
        time.sleep(SETTLE_SECONDS)
        with watching(self.waits):
            prompt, token = self.run()
        self.prompts.append(prompt)
        self.samples.append(token)

    def cases(self, course: Course, kept: list[int]) -> list[Case]:
        case = replace(self.case, disturbed=is_disturbed(self, kept))
        phases = ((course.prompt, self.prompts), (1, self.samples))
        return [replace(case, m=m, samples=[*map(short, taken(t, kept))]) for m, t in phases]


def race(
    runners: Sequence[Runner],
    course: Course,
    facts: ModelFacts,
    origin: str,
    weights: int,
    more: Sequence[Callable[[], None]] = (),
) -> Measurement:
    """`weights` is how many a token multiplies by. `more` take turns in the same rounds."""
    machine, device = describe(course.device), torch.device(course.device)
    running = [runner for runner in runners if runner.case.status == "timed"]
    with using(device, alone=True), torch_threads(course.threads):
        prober = Prober(device, machine.cold_bytes)
        for runner in running:  # it compiles now
            runner.run()
        turns = [*(runner.turn for runner in running), *more, prober.turn(course.threads)]
        kept = calmest_rounds(turns, course.rounds, running)
    cases = [case for runner in runners for case in runner.cases(course, kept)]
    subject = (facts.name, weights, 1, origin, "cold", course.seed)
    return Measurement(machine, versions(), *subject, prober.limits(), [cases], model=facts)
