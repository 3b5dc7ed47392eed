"""A study whose jobs only log when they ran, and save a made-up measurement."""

from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

PARAMETERS = (
    'device = "auto"\nshapes = ["1x32"]\nseed = 0\noutputs = "outputs"\nname = ""\njob = ""'
)
SETUP = """
from qkernels import results
from qkernels.runner.params import Params

p = Params.of(globals())
here = results.folder(p.outputs_path, p.machine_name, "toy")
"""
MEASURE = f"""
import os, sys, time
sys.path.append({str(Path(__file__).parent)!r})
from samples import case, measurement

def log(event):
    with open("log.txt", "a") as file:
        print(event, shapes[0], seed, os.environ.get("TOLD"), file=file)

log("start")
while os.path.exists(f"hold {{shapes[0]}}"):
    time.sleep(0.05)
done = measurement(case("dot", 1 + seed), shape=shapes[0], machine=p.machine)
results.save(done, here, p.job)
log("saved")
"""
REPORT = """
from qkernels import plots

mine = results.load(p.outputs_path, "toy").query("machine == @p.machine_name")
plots.headline(sorted(f"{row.shape} took {row.ms:g} ms." for row in mine.itertuples()), here)
"""


def write(root, count, first=""):
    """`first` is code that runs before each measurement."""
    code = {"parameters": PARAMETERS, "": SETUP, "measure": first + MEASURE, "report": REPORT}
    cells = [new_markdown_cell("# A toy")]
    cells += [new_code_cell(c, metadata={"tags": tag.split()}) for tag, c in code.items()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "", "language": "python"}}
    nbformat.write(new_notebook(cells=cells, metadata=kernel), root / "notebooks/toy.ipynb")
    shapes = [f"{n}x32" for n in range(1, count + 1)]
    (root / "params/toy.yaml").write_text(f"shapes: {shapes}\nname: box")
    return shapes


def logged():
    """(event, shape, seed, $TOLD)"""
    text = Path("log.txt").read_text() if Path("log.txt").exists() else ""
    return [tuple(line.split()) for line in text.splitlines()]
