"""The `qkernels` command."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tqdm import tqdm

from qkernels.bench.exhibits.forms import INTERPRETING
from qkernels.bench.machine import unseen_gpu
from qkernels.lab import checking
from qkernels.results.changes import THRESHOLD
from qkernels.results.store import RESULTS, ResultsError, folder, merge
from qkernels.runner.campaign import merge_campaign, run_campaign
from qkernels.runner.execute import NotebookFailed, execute
from qkernels.runner.jobs import Job, plan
from qkernels.runner.params import OutOfReach, Params, ParamsError, project_root
from qkernels.runner.report import publish, write_index
from qkernels.runner.study import COMMAND_LINE, Study, parse_yaml, several_studies, study_names

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

StudyName = Annotated[str, typer.Option(help="Studies, with commas; by default, all in params/.")]
Profile = Annotated[str, typer.Option(help="quick, default or paper.")]
Name = Annotated[str, typer.Option(help="The machine's folder under outputs/.")]
Shapes = Annotated[str, typer.Option(help="NxK, or a model's file, folder or Hub id.")]
Set = Annotated[str, typer.Option("--set", help="More parameters, as YAML: 'm: [1, 8], seed: 3'.")]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (ValueError, NotebookFailed) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


def _warn(text: str) -> None:
    typer.echo(f"warning: {text}", err=True)


def _overrides(more: str, **given: str) -> dict[str, Any]:
    overrides: dict[str, Any] = parse_yaml(f"{{{more}}}", COMMAND_LINE)
    return overrides | {key: value for key, value in given.items() if value}


def _studies(study: str, profile: str, more: str, **given: str) -> list[Study]:
    root = project_root()
    if not study_names(root):
        raise ParamsError("params/", "no studies here; run this in a qkernels checkout", root)
    overrides = _overrides(more, **given)
    names = [name.strip() for name in study.split(",") if name.strip()]
    if len(names) == 1:
        return [Study.load(root, names[0], profile, overrides)]
    return several_studies(root, names or study_names(root), profile, overrides)


def _jobs(studies: list[Study]) -> list[Job]:
    """A model that cannot be reached costs only its own study, unless no other has work."""
    jobs, lost = [], {}
    for study in studies:
        try:
            jobs += plan(study, _warn)
        except OutOfReach as error:
            lost[study.name] = error
    for name, reason in lost.items():
        if not jobs:
            raise reason
        _warn(f"{name} skips a model: {reason.cause}")
    return jobs


def _run(job: Job) -> str | None:
    """What went wrong, if anything did."""
    notebook = job.file.with_suffix(".ipynb")
    try:
        execute(job.study.without("report"), job.parameters, notebook)
        cause = None if job.records() else "the notebook ended without saving a result"
    except NotebookFailed as error:
        cause = str(error)
    return cause and f"{job.title}: {cause} (see {os.path.relpath(notebook)})"


def _lost_cases(job: Job) -> Iterator[str]:
    """Our own kernels that were wrong or failed. A peer's mishap is only a warning."""
    cases = (case for record in job.records() for race in record.measurement.races for case in race)
    lines = {
        f"{job.title}: {case.contender} on {case.format}, {case.status}: {case.reason}": case.ours
        for case in cases
        if case.status in ("wrong", "failed")
    }
    for line, ours in lines.items():
        if ours:
            yield line
        else:
            _warn(line)


def _finish(places: dict[Path, Study], failures: list[str]) -> None:
    failures += publish(places, typer.echo)
    for failure in failures:
        typer.echo(f"failed: {failure}", err=True)
    raise typer.Exit(bool(failures))


@app.command()
def figures(
    study: StudyName = "",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N; several with commas.")] = "",
    shapes: Shapes = "",
    profile: Profile = "default",
    name: Name = "",
    more: Set = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the jobs.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Measure finished jobs again.")] = False,
    report: Annotated[bool, typer.Option(help="Draw the figures and write the reports.")] = True,
    parallel: Annotated[int, typer.Option(min=1, help="GPU jobs that prepare at once.")] = 1,
) -> None:
    """Measure what is not yet measured, then draw the figures and write the reports."""
    with _refusing():
        studies = _studies(study, profile, more, device=device, shapes=shapes, name=name)
        jobs = _jobs([chosen for chosen in studies if study or not chosen.on_request])
        if study and not jobs:
            cause = unseen_gpu() or f"{study} needs a GPU"
            cause = f"{study} runs on a CPU" if studies[0].needs_cpu else cause
            raise ParamsError("device", cause, COMMAND_LINE)
    if advice := unseen_gpu():
        _warn(advice)
    to_run = [force or not job.records() for job in jobs]
    if dry_run:
        for job, runs in zip(jobs, to_run, strict=True):
            typer.echo(f"{'to run' if runs else 'done  '}  {job.title}")
        return

    pending = list(compress(jobs, to_run))
    for job in pending:  # so that a forced run resumes too; results.json keeps the old records
        job.file.unlink(missing_ok=True)
    failures: list[str] = []
    with tqdm(total=len(jobs), initial=len(jobs) - len(pending), unit="job") as progress:
        on_gpus = [job for job in pending if parallel > 1 and job.parameters["device"] != "cpu"]
        with ThreadPoolExecutor(parallel) as pool:  # each waits to have its GPU alone for timing
            for failure in pool.map(_run, on_gpus):
                failures += [failure] if failure else []
                progress.update()
        for job in (job for job in pending if job not in on_gpus):
            progress.set_postfix_str(job.title)
            failures += [failure] if (failure := _run(job)) else []
            progress.update()
    with _refusing():
        for job in jobs:
            merge(job.place, job.records())  # in case a run was killed between its two writes
            failures += _lost_cases(job)
    drawn = {job.place: job.study for job in jobs if report and (job.place / RESULTS).exists()}
    _finish(drawn, failures)


@app.command()
def report(
    study: StudyName = "", profile: Profile = "default", name: Name = "", more: Set = ""
) -> None:
    """Redraw the figures and reports from stored results, for every machine. Measures nothing."""
    places: dict[Path, Study] = {}
    with _refusing():
        for chosen in _studies(study, profile, more, name=name):
            with chosen.blaming():
                params = Params.of(chosen.values | {"device": "cpu"})
                params.check_figure()
            found = params.outputs_path.glob(f"{params.name or '*'}/{chosen.name}/{RESULTS}")
            places |= {path.parent: chosen for path in sorted(found)}
        if not places:
            raise ResultsError("there are no stored results to draw; run `make figures` first")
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
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "auto", name: Name = ""
) -> None:
    """Run every peer through the known hazards, and write a report."""
    from qkernels.lab import peers  # plots take seconds to import

    with _refusing():
        params = Params.of({"device": device, "name": name, "shapes": "1x32"})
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
