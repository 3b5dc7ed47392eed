"""The model advisor's measurements: every candidate predicted, a plan chosen, and both checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

from torch import Size, Tensor

from qkernels.bench.machine import check_fits, free_bytes
from qkernels.bench.models import fidelity, harness
from qkernels.bench.models.anatomy import Matrix, by_name, matrices_of, with_weights
from qkernels.bench.models.facts import DENSE, PLAN, Layer, ModelFacts, Variant
from qkernels.bench.models.harness import Course, Runner, generate
from qkernels.bench.models.planning import Budget, cheapest
from qkernels.bench.models.prediction import PROMPT, TOKEN, Predictor
from qkernels.bench.models.texts import WINDOWS, Text
from qkernels.bench.sharing import alone_on
from qkernels.bench.stopwatch import short, torch_threads
from qkernels.bench.supervisor import Measurement
from qkernels.bench.workload import origin_of
from qkernels.formats import FORMATS, Format, get_format
from qkernels.models.converting import quantized
from qkernels.models.filling import fill
from qkernels.models.loading import Source

FITTED = FORMATS["q4_0"]
Plan = Mapping[Matrix, Format]


@dataclass
class _Advisor:
    source: Source
    formats: list[Format]
    course: Course
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.course.check(self.source.config)
        self.skeleton = self.source.skeleton(self.course.dtype)
        self.matrices = matrices_of(self.skeleton, self.formats)
        if not self.matrices:
            raise ValueError(f"none of the formats can hold any layer of {self.source.name}")
        self.dense_bytes = sum(p.nbytes for p in self.skeleton.parameters())
        self.weights = sum(matrix.shape.numel() for matrix in self.matrices)
        self.other_bytes = self.dense_bytes - self.weights * self.course.dtype.itemsize
        self.predictor = Predictor(self.skeleton, self.matrices, self.formats, FITTED, self.course)

    def bytes_of(self, matrix: Matrix, fmt: Format) -> int:
        return matrix.nbytes(fmt, self.course.device)

    def nbytes(self, plan: Plan) -> int:
        return self.other_bytes + sum(map(self.bytes_of, plan, plan.values()))

    def seconds(self, plan: Plan, phase: int) -> float:
        return sum(self.predictor.seconds(matrix, fmt, phase) for matrix, fmt in plan.items())

    def uniform(self, fmt: Format) -> Plan:
        """Where its block does not divide K, the next larger candidate stands in, if any."""
        whole = Matrix("", Size((256, 256)), ())

        def distance(other: Format) -> tuple[bool, int, bool]:
            more = self.bytes_of(whole, other) - self.bytes_of(whole, fmt)
            return more < 0, abs(more), other != fmt

        order = sorted(self.formats, key=distance)
        return {matrix: matrix.options(order)[0] for matrix in self.matrices}

    def real(self, text: Text | None, tokens: int) -> tuple[Any, Tensor, Tensor] | None:
        """The dense model, and text to choose on and to check on; if all that can be had."""
        copies = sum(self.bytes_of(m, f) for m in self.matrices for f in m.options(self.formats))
        try:
            if not text:
                raise ValueError("no text was given")
            self.source.check_runs()
            check_fits(1.5 * self.dense_bytes + copies, self.course.device, "the dense model")
            most = getattr(self.source.config, "max_position_embeddings", None) or tokens
            tokens = min(tokens, (most - 1) * WINDOWS)
            halves = text.windows(self.source.tokenizer(), tokens)
            model = self.source.skeleton(self.course.dtype)
            fill(model, self.source.weights(), None)
        except (OSError, ValueError) as error:
            reason = self.source.reason(error)
            self.notes.append(f"No plan was made, and no prediction checked: {reason}.")
            return None
        first, second = (half.to(self.course.device) for half in halves)
        return model.requires_grad_(False).to(self.course.device), first, second

    def limit(self, budget: Budget, stand_in: Runner) -> tuple[Callable[..., float], float]:
        """What a matrix costs in a format, and what all may cost together."""
        if budget.kind == "tokens/s":
            with torch_threads(self.course.threads):
                tokens = [stand_in.run()[TOKEN] for _ in range(self.course.rounds)]
            rest = self.predictor.rest(median(tokens), TOKEN)
            return partial(self.predictor.seconds, phase=TOKEN), 1 / budget.amount - rest
        if budget.kind == "bits":
            return self.bytes_of, budget.amount * self.weights / 8
        total = budget.amount or self.nbytes(self.uniform(get_format(budget.kind)))
        return self.bytes_of, total - self.other_bytes

    def runner(self, contender: str, name: str, model: Any, plan: Plan | None = None) -> Runner:
        sizes = (
            self.predictor.used(m)
            * (self.bytes_of(m, plan[m]) if plan else m.shape.numel() * self.course.dtype.itemsize)
            for m in self.matrices
        )
        run = partial(generate, model, self.course)
        return Runner.of(contender, name, self.course, run, bytes=round(sum(sizes)))


def _stand_ins(name: str, plan: Plan) -> str:
    others = [fmt.key for fmt in plan.values() if fmt.key != name]
    if name == PLAN or not others:
        return ""
    return f"{len(others)} of {len(plan)} matrices are {', '.join(dict.fromkeys(others))}"


def advise(
    source: Source,
    formats: Sequence[str],
    course: Course,
    budget: str,
    text: Text | None,
    text_tokens: int,
) -> list[Measurement]:
    """A race for each distinct matmul, and then the model's."""
    with alone_on(course.device):
        asked = Budget.of(budget)
        named = [*formats, *[asked.kind] * (not asked.amount)]
        advisor = _Advisor(source, [*dict.fromkeys(map(get_format, named))], course)
        predictor = advisor.predictor
        plans = {fmt.key: advisor.uniform(fmt) for fmt in advisor.formats}
        plans = {name: plan for name, plan in plans.items() if get_format(name) in plan.values()}
        stand_in = Runner.of(
            "stand-in", FITTED.key, course, partial(generate, predictor.stand_in, course)
        )
        runners, scores, checked = [stand_in], {}, {}
        cost, limit = advisor.limit(asked, stand_in)

        free = free_bytes(course.device)
        if large := [name for name, plan in plans.items() if advisor.nbytes(plan) > free]:
            room = f"this machine's {free / 1e9:.3g} GB of free memory"
            advisor.notes.append(f"In {', '.join(large)} it would not fit in {room}.")
        if real := advisor.real(text, text_tokens):
            dense, choosing, checking = real
            sites, options = (
                by_name(dense),
                {m: m.options(advisor.formats) for m in advisor.matrices},
            )
            versions = {
                m.name: {fmt.key: quantized(sites[m.name][0], fmt) for fmt in own}
                for m, own in options.items()
            }
            scores = fidelity.calibrated(dense, versions, choosing, course.activations, course.seed)
            costs = [[cost(m, fmt) for fmt in own] for m, own in options.items()]
            if picks := cheapest(costs, [list(scores[m.name].values()) for m in options], limit):
                plans[PLAN] = {
                    m: own[i] for (m, own), i in zip(options.items(), picks, strict=True)
                }
            else:
                advisor.notes.append(f"No choice of these formats is within {budget}.")
            models = {DENSE: dense}
            runners.append(advisor.runner(f"dense-{stand_in.case.dtype}", DENSE, dense))
            for name, plan in plans.items():
                weights = {m.name: versions[m.name][fmt.key] for m, fmt in plan.items()}
                models[name] = with_weights(dense, weights, course.activations)
                runners.append(advisor.runner("qkernels", name, models[name], plan))
            checked = dict(
                zip(models, fidelity.compare(dense, [*models.values()], checking), strict=True)
            )

        read = f"{text}, {real[2].numel()} tokens" if real else ""
        layers = [
            Layer(
                m.name,
                "x".join(map(str, m.shape)),
                plans[PLAN][m].key if PLAN in plans else "",
                {fmt: short(score) for fmt, score in scores.get(m.name, {}).items()},
            )
            for m in advisor.matrices
        ]
        facts = ModelFacts(
            source.name,
            course.prompt,
            course.tokens,
            [],
            layers,
            FITTED.key,
            budget,
            read,
            advisor.notes,
        )
        origin = "; ".join(filter(None, [origin_of(source.path, source.name), read, budget]))
        used = round(sum(predictor.used(m) * m.shape.numel() for m in advisor.matrices))
        done = harness.race(runners, course, facts, origin, used)

        rests = [predictor.rest(median(done.races[0][p].samples), p) for p in (PROMPT, TOKEN)]
        variants = [Variant(DENSE, advisor.dense_bytes)] + [
            Variant(
                name,
                advisor.nbytes(plan),
                short(rests[TOKEN] + advisor.seconds(plan, TOKEN)),
                short(rests[PROMPT] + advisor.seconds(plan, PROMPT)),
                within_budget=sum(map(cost, plan, plan.values())) <= 1.01 * limit,
                estimated_kl=short(sum(scores[m.name][f.key] for m, f in plan.items()))
                if scores
                else None,
                note=_stand_ins(name, plan),
            )
            for name, plan in plans.items()
        ]
        if checked:
            variants = [
                replace(
                    v, kl=[*map(short, checked[v.name][0])], perplexity=short(checked[v.name][1])
                )
                for v in variants
            ]
        return [*predictor.races, replace(done, model=replace(facts, variants=variants))]
