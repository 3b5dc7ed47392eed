"""The notebooks, params and docs that come with the package, copied for a user to edit."""

from pathlib import Path

from qkernels.atomic import write_atomically

_PACKAGE = Path(__file__).parents[1]
_HOME = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
"""In a wheel, or in a checkout."""
_FILES = ("notebooks/[!.]*.ipynb", "params/**/[!.]*.yaml", "docs/[!.]*.md")
_IGNORED = b".ipynb_checkpoints/\noutputs/**/jobs/\noutputs/**/*.lock\noutputs/.slurm/\n*.partial\n"


def copy_to(folder: Path) -> list[Path]:
    """Nothing is overwritten. The result is the files there that differ from the package's."""
    found = (file for pattern in _FILES for file in sorted(_HOME.glob(pattern)))
    files = {folder / file.relative_to(_HOME): file.read_bytes() for file in found}
    kept = [path for path, data in files.items() if path.exists() and path.read_bytes() != data]
    for path, data in (files | {folder / ".gitignore": _IGNORED}).items():
        if not path.exists():
            write_atomically(path, data)
    return kept
