"""The `qkernels` command."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tqdm import tqdm

from qkernels.bench.exhibits.forms import INTERPRETING
from qkernels.bench.machine import unseen_gpu
from qkernels.lab import checking
from qkernels.results import folder
from qkernels.results.changes import THRESHOLD
from qkernels.results.store import ResultsError, places_of
from qkernels.runner import starter
from qkernels.runner.campaign import merge_campaign, run_campaign
from qkernels.runner.doctor import findings
from qkernels.runner.execute import NotebookFailed
from qkernels.runner.jobs import Job, plan_all, superseded
from qkernels.runner.params import Params, ParamsError, project_root
from qkernels.runner.reports import publish
from qkernels.runner.reports.index import write_index
from qkernels.runner.running import run
from qkernels.runner.runs import NOT_MEASURED
from qkernels.runner.study import COMMAND_LINE, Study, several_studies, study_names
from qkernels.runner.yaml import parse_settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

StudyName = Annotated[str, typer.Option(help="Studies, with commas; by default, all in params/.")]
Profile = Annotated[str, typer.Option(help="quick, default or paper.")]
Name = Annotated[str, typer.Option(help="The machine's folder under outputs/.")]
Shapes = Annotated[str, typer.Option(help="NxK, or a model's file, folder or Hub id.")]
Model = Annotated[str, typer.Option(help="A Hub id, a folder, a GGUF file or a config.json.")]
Set = Annotated[str, typer.Option("--set", help="More parameters, as YAML: 'm: [1, 8], seed: 3'.")]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, NotebookFailed) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _warn(text: str) -> None:
    typer.echo(f"warning: {text}", err=True)


def _overrides(more: str, **given: str) -> dict[str, Any]:
    overrides: dict[str, Any] = parse_settings(more, COMMAND_LINE)
    return overrides | {key: value for key, value in given.items() if value}


def _studies(study: str, profile: str, more: str, **given: str) -> list[Study]:
    root = project_root()
    if not study_names(root):
        raise ParamsError("params/", "no studies here; `qkernels init` copies them in", root)
    overrides = _overrides(more, **given)
    names = [name.strip() for name in study.split(",") if name.strip()]
    if len(names) == 1:
        return [Study.load(root, names[0], profile, overrides)]
    return several_studies(root, names or study_names(root), profile, overrides)


def _stored(studies: list[Study]) -> dict[Path, Study]:
    """Every machine's folder that has results of these, or the named machine's."""
    places: dict[Path, Study] = {}
    for study in studies:
        with study.blaming():
            params = Params.of(study.values | {"device": "cpu"})
            params.check_figure()
        found = places_of(params.outputs_path, study.name)
        places |= {place: study for place in found if params.name in ("", place.parent.name)}
    return places


def _finish(places: dict[Path, Study], failures: list[str], jobs: Sequence[Job] = ()) -> None:
    ids = {job.place: job.run.id for job in jobs}
    for failure in (failures := failures + publish(places, typer.echo, ids)):
        typer.echo(f"failed: {failure}", err=True)
    raise typer.Exit(bool(failures))


@app.command()
def init(
    path: Annotated[Path, typer.Argument(help="It is made if need be.")] = Path(),
    measure: Annotated[bool, typer.Option("--figures", help="Then run `figures` there.")] = False,
    profile: Profile = "default",
) -> None:
    """Copy the notebooks, params and docs into a folder of your own. Nothing is overwritten."""
    with _refusing():
        for file in starter.copy_to(path):
            _warn(f"kept your {file}, which differs from this release's")
    typer.echo(f"In {path}, run `qkernels figures` to measure, or `jupyter lab` for the notebooks.")
    if measure:
        with chdir(path):
            figures(profile=profile)


@app.command()
def doctor() -> None:
    """Say what hardware, instruction set and peers are here, and how to get what is missing."""
    typer.echo(findings(lab=True))


@app.command()
def figures(
    study: StudyName = "",
    device: Annotated[str, typer.Option(help="cpu, gpus or cuda:N; several with commas.")] = "",
    shapes: Shapes = "",
    model: Model = "",
    profile: Profile = "default",
    name: Name = "",
    more: Set = "",
    cluster: Annotated[str, typer.Option(help="Run on Slurm, by params/clusters/NAME.yaml.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the jobs.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Measure finished jobs again.")] = False,
    report: Annotated[bool, typer.Option(help="Draw the figures and write the reports.")] = True,
    parallel: Annotated[int, typer.Option(min=1, help="Jobs that prepare at once on a GPU.")] = 1,
    main: Annotated[
        bool, typer.Option("--main", help="Give a narrowed run the study's report.")
    ] = False,
) -> None:
    """Measure what is not yet measured, then draw the figures and write the reports."""
    stale = time.time() * force
    with _refusing():
        given = {"device": device, "shapes": shapes, "models": model, "name": name}
        studies = [s for s in _studies(study, profile, more, **given) if study or not s.on_request]
        studies = [replace(s, main=main) for s in studies]
        if cluster:
            from qkernels.runner.cluster import Cluster, submit

            settings, root = Cluster.load(project_root(), cluster), project_root()
            failures = submit(settings, root, studies, typer.echo, _warn, dry_run, stale, parallel)
            _finish(_stored(studies) if report and not dry_run else {}, failures)
        jobs, failures = plan_all(studies, _warn)
        if study and not jobs:
            cause = unseen_gpu() or f"{study} needs a GPU"
            cause = f"{study} runs on a CPU" if studies[0].needs_cpu else cause
            raise ParamsError("device", cause, COMMAND_LINE)
        if advice := unseen_gpu():
            _warn(advice)
        if dry_run:
            outdated = superseded(jobs)
            for job in jobs:
                done = not force and job.file not in outdated and job.records()
                typer.echo(f"{'done  ' if done else 'to run'}  {job.title}")
        else:
            failures += run(jobs, _warn, stale, parallel)
    places = {job.place: job.study for job in jobs if report and not dry_run}
    _finish(
        {p: s for p, s in places.items() if p in places_of(p.parents[1], s.name)}, failures, jobs
    )


@app.command()
def report(
    study: StudyName = "", profile: Profile = "default", name: Name = "", more: Set = ""
) -> None:
    """Redraw the figures and reports from stored results, for every machine. Measures nothing."""
    with _refusing():
        if not (places := _stored(_studies(study, profile, more, name=name))):
            raise ResultsError("there are no stored results to draw; run `qkernels figures` first")
        for key in sorted(_overrides(more).keys() & Params.model_fields.keys() - {*NOT_MEASURED}):
            _warn(f"{key} has no effect: a report takes it from the run that it shows")
    _finish(places, [])


@app.command()
def check(
    kernel: Annotated[str, typer.Argument(help="file.py::function, or a contender's name.")],
    formats: Annotated[list[str], typer.Argument(help="Like q4_0.")],
    device: Annotated[str | None, typer.Option(help="cpu or cuda.")] = None,
    seconds: Annotated[float, typer.Option(help="For each format.")] = checking.SECONDS,
    large: Annotated[bool, typer.Option("--large", help="Also inputs of several GB.")] = False,
) -> None:
    """Run a kernel through the known hazards. The status is 1 unless it passes."""
    passed = True
    for fmt in formats:
        with _refusing():
            result = checking.check(kernel, fmt, device=device, seconds=seconds, large=large)
        typer.echo(result)
        passed &= result.passed
    raise typer.Exit(not passed)


@app.command()
def check_peers(
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "auto",
    name: Name = "",
    outputs: Annotated[str, typer.Option(help="The results' folder.")] = "outputs",
) -> None:
    """Run every peer through the known hazards, and write a report."""
    from qkernels.lab import peers  # plots take seconds to import

    with _refusing():
        params = Params.of({"device": device, "name": name, "outputs": outputs})
    place = folder(params.outputs_path, params.machine_name, "conformance")
    for page in (peers.publish(params.device, place), write_index(params.outputs_path)):
        typer.echo(f"wrote {os.path.relpath(page)}")


@app.command()
def diff(
    old: Annotated[str, typer.Argument(help="A results file or folder; with --study, a revision.")],
    new: Annotated[
        str | None, typer.Argument(help="The same; by default the working tree.")
    ] = None,
    study: Annotated[str, typer.Option(help="Run this at both git revisions, interleaved.")] = "",
    shapes: Shapes = "",
    profile: Profile = "default",
    more: Set = "",
    threshold: Annotated[float, typer.Option(help="A smaller change is none.")] = THRESHOLD,
) -> None:
    """Say which cases became faster or slower. The status is 1 if any is slower, or broken."""
    from qkernels.lab.regressing import regressions

    with _refusing():
        params = _overrides(more, shapes=shapes)
        found = regressions(
            old, new, study=study, profile=profile, params=params, threshold=threshold
        )
    typer.echo(found)
    raise typer.Exit(not found.passed)


@app.command()
def calibrate(trials: Annotated[int, typer.Option(min=1, help="Of each kind.")] = 20) -> None:
    """Count diff's false alarms on this machine, and how often it catches a slowdown."""
    from qkernels.lab import calibrating

    for kind, revisions in (("stored results", False), ("revisions", True)):
        done = tqdm(calibrating.trials(trials, revisions), kind, trials, disable=None)
        alarms, shares = zip(*done, strict=True)
        typer.echo(
            f"{kind}: {sum(alarms)} false alarms in {trials} comparisons. A slowdown of "
            f"{calibrating.SLOWDOWN:.0%} was caught in {sum(map(bool, shares))}, "
            f"and in {sum(shares) / trials:.0%} of its cases."
        )


@app.command()
def campaign(
    archive: Annotated[Path, typer.Option(help="The file to leave.")] = Path("campaign.zip"),
    minutes: Annotated[float, typer.Option(min=0.01, help="It stops by then.")] = 9.5,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="On tiny shapes, interpreted.")
    ] = False,
    steps: Annotated[str, typer.Option(help="Only these, with commas.")] = "",
) -> None:
    """On a GPU: check the kernels, race the peers, tune, and run the studies."""
    with _refusing():
        if rehearse and not INTERPRETING:
            raise ParamsError("--rehearse", "needs TRITON_INTERPRET=1", COMMAND_LINE)
        if not rehearse and (INTERPRETING or not torch.cuda.is_available()):
            cause = unseen_gpu() or "the campaign needs a GPU, and TRITON_INTERPRET unset"
            raise ParamsError("device", cause, COMMAND_LINE)
        only = steps.replace(",", " ").split()
        passed = run_campaign(project_root(), archive, 60 * minutes, rehearse, typer.echo, only)
    typer.echo(f"wrote {archive}")
    raise typer.Exit(not passed)


@app.command("merge")
def merge_archive(archive: Path) -> None:
    """Add a campaign's results to outputs/. `report` then draws them."""
    with _refusing():
        for place in merge_campaign(archive, project_root() / "outputs"):
            typer.echo(f"merged {os.path.relpath(place)}")
