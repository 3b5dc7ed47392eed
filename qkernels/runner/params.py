"""What a notebook's parameters may be. The runner and the notebook check them with this model."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import torch
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
)

from qkernels.bench.cases import Entry
from qkernels.bench.exhibits.forms import uses_triton
from qkernels.bench.guests import SEPARATOR, contender_of, name_of
from qkernels.bench.machine import Machine, describe, unseen_gpu
from qkernels.bench.models.planning import Budget
from qkernels.bench.models.texts import Text
from qkernels.bench.supervisor import WEIGHT_BYTES, check_memory
from qkernels.bench.workload import SHAPE, Workload, workloads
from qkernels.formats import get_format
from qkernels.readers import UnknownArchitecture, Unreachable
from qkernels.results.store import RESULTS, Unreadable, read
from qkernels.results.views import View, Viewed
from qkernels.runner.lineup import at_revisions, guests

if TYPE_CHECKING:
    from qkernels.bench.models.harness import Course
    from qkernels.models.loading import Source


class ParamsError(ValueError):
    def __init__(self, key: str, cause: object, source: object = "parameters") -> None:
        super().__init__(f"{source}: {key}: {cause}")
        self.key, self.cause = key, cause


class OutOfReach(ParamsError):
    """All that a study would measure are models that cannot be reached, or are not known."""


def first_fault(error: ValidationError, known: Iterable[str]) -> tuple[str, str]:
    """Its key and its cause."""
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    if first["type"] == "extra_forbidden":
        return key, f"unknown parameter; the known are {', '.join(known)}"
    if first["type"] == "value_error":
        return key, str(first["ctx"]["error"])
    return key, f"{first['msg']}, not {first['input']!r}"


def project_root() -> Path:
    """The nearest folder, from here upward, that has `notebooks/` and `params/`; or else here."""
    here = Path.cwd()
    roots = (
        p for p in (here, *here.parents) if (p / "notebooks").is_dir() and (p / "params").is_dir()
    )
    return next(roots, here)


def _as_list(value: object) -> object:
    """One value stands for a list of one, and "a, b" for a list of two."""
    if isinstance(value, str):
        parts = [part.strip() for part in value.split(",") if part.strip()]
        return [int(part) if part.isdecimal() else part for part in parts]
    return value if isinstance(value, list) else [value]


def _shape_list(value: object) -> object:
    """Also "4x32 8x32", and [N, K] for a shape."""
    if isinstance(value, str) and not re.sub(rf"{SHAPE.pattern}|,", "", value):
        return [match[0] for match in SHAPE.finditer(value)]
    if isinstance(value, str) and (project_root() / value).is_file():
        return [value]
    listed = _as_list(value)
    assert isinstance(listed, list)
    if any(isinstance(item, int) for item in listed):
        raise ValueError(f"write each shape as NxK, like 4096x4096, not as {value}")
    return ["x".join(map(str, item)) if isinstance(item, list) else item for item in listed]


def _device(name: str) -> str:
    name = name.strip().lower()
    if name in ("auto", "gpus"):
        return "cuda:0" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return name
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f"{name!r} is not auto, cpu, cuda or cuda:N")
    if (index := int(match[1] or 0)) >= torch.cuda.device_count():
        raise ValueError(unseen_gpu() or f"no {name}: torch sees {torch.cuda.device_count()} GPUs")
    return f"cuda:{index}"


def _lower(name: object) -> object:
    return name.strip().lower() if isinstance(name, str) else name


def _threads(count: object) -> object:
    count = _lower(count)
    if count != "all" and (type(count) is not int or count < 1):
        raise ValueError(f"{count!r} is not 'all' or a number of threads")
    return count


def _budget(text: object) -> object:
    Budget.of(str(text or 0))
    return text


def _contender(name: str) -> str:
    found = contender_of(name, project_root())
    return name.strip() if SEPARATOR in name else found.name


def _kernel_file(spec: str) -> str:
    if SEPARATOR not in spec:
        raise ValueError(f"write a kernel as file.py{SEPARATOR}function, not as {spec!r}")
    return spec


def _source(spec: str, root: Path) -> "Source":
    from qkernels.models.loading import Source  # transformers takes seconds to import

    source = Source.find(spec.strip(), root)
    source.check_architecture()
    return source


def _folder_name(name: str) -> str:
    if re.search(r"^\.|[/\\\x00-\x1f]", name) or PurePath(name).drive or len(name.encode()) > 200:
        raise ValueError(f"{name!r} cannot name a folder; use no slash, and no dot at its start")
    return name


T = TypeVar("T")
Many = Annotated[
    list[T], BeforeValidator(_as_list), AfterValidator(lambda v: list(dict.fromkeys(v)))
]
Some = Annotated[Many[T], Field(min_length=1)]
Word = Annotated[T, BeforeValidator(_lower)]
Positive = Annotated[int, Field(gt=0)]
FormatName = Annotated[str, AfterValidator(lambda name: get_format(name).key)]
ContenderName = Annotated[str, AfterValidator(_contender)]
KernelFile = Annotated[str, AfterValidator(_kernel_file), AfterValidator(_contender)]
ShownName = Annotated[ContenderName, AfterValidator(name_of)]
Threads = Annotated[int | Literal["all"], BeforeValidator(_threads)]
# In YAML, a key whose lines are all commented out is null.
MAY_BE_BLANK = BeforeValidator(lambda value: {} if value is None else value)
FolderName = Annotated[str, AfterValidator(_folder_name)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class FigureParams(Strict):
    machines: Some[str] | None = None
    shapes: Some[str] | None = None
    contenders: Some[ShownName] | None = None
    labels: Annotated[dict[str, str], MAY_BE_BLANK] = {}
    width: Annotated[float, Field(ge=2, le=40)] = 12
    font_size: Annotated[float, Field(ge=3, le=30)] = 9


class Params(Strict):
    """A notebook takes the ones that its parameters cell sets, and has its own defaults there."""

    device: Annotated[str, AfterValidator(_device)] = "cpu"
    shapes: Annotated[list[str], BeforeValidator(_shape_list), Field(min_length=1)] = []
    models: Some[str] = []
    prompt: Annotated[int, Field(gt=1, le=2**20)] = 128
    tokens: Annotated[int, Field(gt=0, le=2**16)] = 16
    activations: Word[Literal["int8", "exact", "int8-token"]] = "int8"
    budget: Annotated[str, BeforeValidator(_budget)] = "q4_0"
    text: Annotated[str, BeforeValidator(lambda name: name or "")] = ""
    text_tokens: Annotated[int, Field(ge=32, le=2**16)] = 1024
    formats: Many[FormatName] = []
    paper_formats: Many[FormatName] = []
    exact_formats: Many[FormatName] = []
    batch_formats: Many[FormatName] = []
    any_shape: bool = False
    contenders: Some[ContenderName] | None = None
    without: Many[ContenderName] = []
    kernels: Many[KernelFile] = []
    revisions: list[str] = []
    """Folders that hold the source at two revisions. Only `qkernels diff` sets them."""
    dtypes: Some[Word[Literal["float16", "bfloat16", "float32"]]] = ["float16"]
    m: Some[Positive] = [1]
    half_m: Many[Positive] = []
    threads: Some[Threads] = ["all"]
    batch_threads: Some[Threads] = ["all"]
    rounds: Annotated[int, Field(gt=0, le=1000)] = 6
    batch_rounds: Annotated[int, Field(gt=0, le=1000)] = 6
    cache: Word[Literal["cold", "hot"]] = "cold"
    caches: Some[Word[Literal["cold", "hot"]]] = ["cold"]
    experts: Positive = 32
    topk: Positive = 4
    routings: Some[Word[Literal["even", "skewed"]]] = ["even"]
    cpu_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    weight_bytes: Annotated[float, Field(gt=0)] = WEIGHT_BYTES
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    tune_seconds: Annotated[float, Field(ge=0, le=86400)] = 0
    experimental: bool = False
    timeout: Annotated[float, Field(gt=0, le=86400)] = 300
    figure: Annotated[FigureParams, MAY_BE_BLANK] = FigureParams()
    outputs: str = "outputs"
    name: FolderName = ""
    job: FolderName = ""
    run_id: FolderName = ""
    """Of the stored run that a report shows. Only the runner sets it."""
    _begin: Any = PrivateAttr(None)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Params":
        """From a notebook's globals, or any mapping. Names that are not parameters are ignored."""
        try:
            given = {key: values[key] for key in cls.model_fields if key in values}
            params = cls.model_validate(given)
        except ValidationError as error:
            raise ParamsError(*first_fault(error, FigureParams.model_fields)) from None
        if "__builtins__" in values and not params.job and not params.run_id:
            from qkernels.runner.by_hand import begin  # it reads studies, which need this module

            params._begin = partial(begin, params, dict(values))
        return params

    @property
    def machine(self) -> Machine:
        return describe(self.device)

    @cached_property
    def machine_name(self) -> str:
        """Virtual machines of one name can differ in cache; the second then says its size."""
        if self.name:
            return self.name
        slug = self.machine.slug
        files = self._outputs.glob(f"{slug}/*/{RESULTS}")
        for file in files:
            with suppress(Unreadable):
                if any(record.measurement.machine != self.machine for record in read(file)):
                    return f"{slug}-{self.machine.cache_bytes >> 20}mib"
        return slug

    @property
    def _outputs(self) -> Path:
        return project_root() / Path(self.outputs).expanduser()

    @cached_property
    def outputs_path(self) -> Path:
        """In a report, and in a notebook that runs by itself, it shows only that one run."""
        if not self.run_id and not self._begin:
            return self._outputs
        view = View(self.machine_name, self.run_id, self._begin)
        return Viewed.of(self._outputs, view, self._outputs)

    @property
    def timing(self) -> dict[str, Any]:
        """The keyword arguments of `bench.measure`."""
        names = {"device", "threads", "batch_threads", "rounds", "batch_rounds", "cache", "seed"}
        return self.model_dump(include=names | {"tune_seconds", "timeout", "weight_bytes"})

    @property
    def triton(self) -> bool:
        """Whether an experiment's kernels run in their Triton form."""
        return uses_triton(torch.device(self.device))

    @property
    def own_kernels(self) -> list[str]:
        """The files' functions that race."""
        named = [*self.kernels, *(name for name in self.contenders or () if SEPARATOR in name)]
        specs = [spec for spec in dict.fromkeys(named) if spec not in self.without]
        if len(set(map(name_of, specs))) < len(specs):
            raise ParamsError("kernels", f"two of {', '.join(specs)} have the same name")
        return specs

    def chosen(self, field: Iterable[Entry]) -> list[Entry]:
        field, trees = list(field), [*map(Path, self.revisions)]
        left = [e for e in field if e.contender.name not in self.without]
        left = [e for e in left if not self.contenders or e.contender.name in self.contenders]
        # Users' kernels take their work from ours, also where ours are left out.
        like = left if any(entry.contender.ours for entry in left) else field
        if trees:
            return list(at_revisions(left, like, self.own_kernels, trees))
        return left + guests(like, self.own_kernels, project_root())

    def reduced(self, workload: Workload) -> Workload:
        """On a CPU, a stack keeps `cpu_fraction` of its experts."""
        if not workload.experts or self.device != "cpu":
            return workload
        return replace(
            workload, experts=max(workload.topk, round(workload.experts * self.cpu_fraction))
        )

    def check_figure(self, measuring: Collection[str] = ()) -> None:
        """The figure's machines have results, or are about to."""
        known = {*measuring, *(path.name for path in self.outputs_path.glob("*/"))}
        for name in set(self.figure.machines or ()) - known:
            raise ParamsError("figure.machines", f"{name!r} is none of {', '.join(sorted(known))}")

    def check_threads(self) -> None:
        most = describe("cpu").threads
        for key in ("threads", "batch_threads"):
            for count in (c for c in getattr(self, key) if c != "all" and c > most):
                raise ParamsError(key, f"{count} is not a number of threads from 1 to {most}")

    @property
    def subject(self) -> str:
        """The key that lists what the jobs are about."""
        return "models" if self.models else "shapes"

    @cached_property
    def _found(self) -> tuple[list[Any], list[str]]:
        found, skipped, root = list[Any](), [], project_root()
        for spec in self.models or self.shapes:
            try:
                found += [_source(spec, root)] if self.models else workloads(spec, root)
            except (Unreachable, UnknownArchitecture) as error:
                skipped.append(str(error))
            except (ValueError, OSError) as error:
                raise ParamsError(self.subject, error) from None
        if not found:
            raise OutOfReach(self.subject, skipped[0] if skipped else "name at least one")
        return list(dict.fromkeys(found)), list(dict.fromkeys(skipped))

    @property
    def unreachable(self) -> list[str]:
        """Why some models are left out."""
        return self._found[1]

    @property
    def sources(self) -> list["Source"]:
        """Of `models`."""
        return self._found[0]

    @cached_property
    def content(self) -> Text | None:
        """Of `text`."""
        try:
            return Text.read(self.text, project_root()) if self.text else None
        except ValueError as error:
            raise ParamsError("text", error) from None

    @property
    def course(self) -> "Course":
        """How whole models are run."""
        from qkernels.bench.models.harness import Course

        most, asked = self.machine.threads, self.threads[-1]
        threads = most if asked == "all" else min(most, asked)
        sizes = (threads, self.prompt, self.tokens, self.rounds)
        return Course(self.device, *sizes, self.activations, self.seed)

    @cached_property
    def weights(self) -> list[Workload]:
        """Of `shapes`, whatever the hardware. Every format can hold a listed shape."""
        found = self._found[0]
        try:
            found = list(dict.fromkeys(map(self._stacked, found)))
            for workload in found:
                self._check_blocks(workload)
        except ValueError as error:
            raise ParamsError("shapes", error) from None
        return found

    @cached_property
    def workloads(self) -> list[Workload]:
        """The `weights`, if each fits in this device's memory."""
        found = self.weights
        try:
            for workload in found:
                check_memory(self.reduced(workload), self.device, max(self.m), self.weight_bytes)
        except ValueError as error:
            raise ParamsError("shapes", error) from None
        return found

    def _stacked(self, workload: Workload) -> Workload:
        """A study with `topk` is one of experts."""
        if "topk" in self.model_fields_set:
            return workload if workload.experts else workload.as_stack(self.experts, self.topk)
        if workload.experts and not self.any_shape:
            raise ValueError(f"{workload} is a stack of experts, and this study takes matrices")
        return workload

    def _check_blocks(self, workload: Workload) -> None:
        if workload.path or workload.experts or self.any_shape:
            return
        # Only `bit_scaling` adds formats by these keys. The survey's exact ones are of `formats`.
        more = ("paper_formats", "exact_formats")
        for key in ("formats", *(more if "paper_formats" in self.model_fields_set else ())):
            for fmt in map(get_format, getattr(self, key)):
                if workload.k % fmt.block:
                    raise ValueError(
                        f"K={workload.k} of {workload} is not a multiple of {fmt.block}, the block "
                        f"of {fmt}; change the shape, or take {fmt} out of {key}"
                    )
