"""A study at two git revisions. Today's notebook and stopwatch race both revisions' kernels."""

import io
import shutil
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from tqdm import tqdm

from qkernels.bench.revisions import rename_package
from qkernels.bench.sharing import alone_on
from qkernels.results import load
from qkernels.results.store import gather
from qkernels.runner.jobs import plan
from qkernels.runner.params import ParamsError, project_root
from qkernels.runner.study import COMMAND_LINE, Study

ROUNDS = 24
_SIDES = ("old", "new")
_SOURCES = (".", ":(exclude)outputs")


def git(root: Path, *arguments: str) -> bytes:
    run = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)
    if run.returncode:
        raise ParamsError("git", run.stderr.decode(errors="replace").strip(), COMMAND_LINE)
    return run.stdout


def _copy(root: Path, revision: str | None, tree: Path) -> None:
    """Without a revision, the working tree's files that git does not ignore."""
    tree.mkdir()
    if revision is None:
        listed = git(root, "ls-files", "-z", "-co", "--exclude-standard", "--", *_SOURCES)
        for name in listed.decode().split("\0"):
            if (root / name).is_file():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / name, tree / name)
    else:
        archive = git(root, "archive", "--format=zip", "--end-of-options", revision, *_SOURCES)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(tree)
    rename_package(tree)


def race_revisions(
    old: str, new: str | None, name: str, profile: str, overrides: Mapping[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each revision's cases. Nothing is stored, and the checkout is not touched."""
    root = project_root()
    with TemporaryDirectory() as folder:
        outputs, trees = Path(folder, "outputs"), [Path(folder, side) for side in _SIDES]
        known = Study.load(root, name, profile, overrides).values
        rounds: dict[str, Any] = {key: ROUNDS for key in ("rounds", "batch_rounds") if key in known}
        settings = {**rounds, **overrides, "outputs": str(outputs), "figure": {"machines": None}}
        study = Study.load(root, name, profile, settings)
        jobs = plan(study.with_parameter("revisions", list(map(str, trees))))
        for revision, tree in zip((old, new), trees, strict=True):
            _copy(root, revision, tree)
        for job in tqdm(jobs, unit="job", disable=None):
            with alone_on(job.devices[0]):
                job.execute(job.devices[0])
            gather(job.place)
        table = load(outputs, study.name)
    names = table.contender.str.rpartition("@")
    before, after = (table.assign(contender=names[0])[names[2] == side] for side in _SIDES)
    return before, after
