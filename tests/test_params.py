"""Params are read strictly, and bad ones are refused before any job starts."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from samples import MACHINE, case, measurement
from typer.testing import CliRunner

from qkernels import results
from qkernels.bench.machine import describe
from qkernels.runner.cli import app
from qkernels.runner.jobs import plan
from qkernels.runner.study import Study, several_studies, study_names
from qkernels.runner.yaml import parse_settings

FILE = "params/bit_scaling.yaml"


def jobs(project, profile="default", **overrides):
    return plan(Study.load(project, "bit_scaling", profile, {"device": "cpu"} | overrides))


def refusal(*arguments):
    outcome = CliRunner().invoke(app, ["figures", *arguments])
    assert outcome.exit_code == 2, outcome.output
    return outcome.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("shpaes: [64x256]", "shpaes: unknown parameter; the nearest are shapes"),
        ("profiles: {paper: {round: 3}}", "profile paper: round: unknown parameter"),
        ("figure: {widht: 3}", "figure.widht: unknown parameter"),
        ("figure: {machines: [nowhere]}", "figure.machines: 'nowhere' is none of"),
        ("formats: [q4_O]", "formats: unknown format 'q4_O'.*q4_0"),
        ("contenders: [gmml]", "contenders: unknown contender 'gmml'.*ggml"),
        ("shapes: [64x256, 64x576]", "shapes: K=576 .* multiple of 128, the block of q1_0"),
        ("shapes: [4096000x4096000]", "shapes: .* GiB of memory"),
        (
            "shapes: [8x64x256 top 2]",
            "shapes: .* a stack of experts, and this study takes matrices",
        ),
        ("shapes: [4096, 4096]", "shapes: write each shape as NxK"),
        ("shapes: [0x32]", "shapes: write each shape as NxK"),
        ("shapes: ['0x256']", "shapes: 0x256 is empty"),
        ("shapes: []", "shapes: .*at least 1"),
        ("shapes: missing.gguf", "shapes: 'missing.gguf' is neither"),
        ("rounds: 1e3", "rounds: .*integer"),
        ("rounds: true", "rounds: .*integer"),
        ("m: [0]", "m: .*greater than 0"),
        ("threads: [9999]", "threads: 9999 is not"),
        ("cache: no", "cache: .*'no'"),
        ("device: cuda:99", "device: "),
        ("name: ../up", "name: .*cannot name a folder"),
        ("rounds: 3\nrounds: 4", "line 2: found duplicate key"),
        ("shapes: [64x256\nrounds: 4", "line 2: "),
        ("m: 2,048", "line 1: 2,048 is ambiguous; write 2048"),
        ("m: [1, 2,048]", "line 1: 2,048 is ambiguous"),
        ("m: [2,048]", "line 1: 2,048 is ambiguous"),
        ("shapes: [4,096x4,096]", "line 1: .* is ambiguous"),
        ("profiles: {paper: {m: [1, 16,384]}}", "line 1: 16,384 is ambiguous"),
        ("- 64x256", "top level: expected"),
    ],
)
def test_refused_with_file_key_and_cause(project, content, message):
    (project / FILE).write_text(content)
    assert re.search(f"{FILE}.* {message}", refusal())
    assert not (project / "outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--study", "bit-scaling"], "unknown study; the nearest are bit_scaling"),
        (["--profile", "quik"], "unknown profile; the nearest are quick"),
        (["--shapes", "64x100"], "command line: shapes: K=100"),
        (["--set", "m: 2,048"], "2,048 is ambiguous"),
        (["--set", "seed=1"], "write each setting as 'name: value'"),
        (["--set", "sead: 1"], "command line: sead: unknown parameter"),
    ],
)
def test_the_command_line_is_as_strict(project, arguments, message):
    assert message in refusal(*arguments)


def test_other_hardware_is_refused_before_measuring(project):
    place = results.folder(project / "outputs", "box", "bit_scaling")
    results.save(measurement(case("dot", 1), machine=replace(MACHINE, name="Elsewhere")), place)
    assert "Elsewhere" in refusal("--name", "box", "--device", "cpu")


def test_other_hardware_of_the_same_name_does_not_stop_a_run(project):
    here = describe("cpu")
    place = results.folder(project / "outputs", here.slug, "bit_scaling")
    assert jobs(project)[0].place == place
    results.save(measurement(case("dot", 1), machine=replace(here, cache_bytes=1)), place)
    assert jobs(project)[0].place.parent.name == f"{here.slug}-{here.cache_bytes >> 20}mib"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfshapes: [64x256, 32x512]\r\nformats: [q4_0]\r\n",
        "shapes: [64x256, 32x512]\nformats: [q4_0]".encode("utf-16"),
        "shapes:\n  - 64 X 256\n  - 32\N{MULTIPLICATION SIGN}512\nformats: Q4_0".encode(),
        b"shapes: [[64, 256], [32, 512], 64x256]\nformats: [q4_0, Q4_0]",
        b"shapes: 64x256, 32x512\nformats: q4_0\nfigure:\n  # width: 7\n",
        b"shapes: 64x256 32x512\nformats: [q4_0]\nprofiles:\n",
    ],
)
def test_files_as_people_type_them_give_the_same_jobs(project, content):
    (project / FILE).write_text("shapes: [64x256, 32x512]\nformats: [q4_0]")
    clean = [job.parameters for job in jobs(project)]
    (project / FILE).write_bytes(content)
    assert [job.parameters for job in jobs(project)] == clean


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("m: 1,16", {"m": [1, 16]}),
        ("m: 1, 16, seed: 3", {"m": [1, 16], "seed": 3}),
        ("m: [1,128,512]", {"m": [1, 128, 512]}),
        ("shapes: 64x256,128x256", {"shapes": ["64x256", "128x256"]}),
        ("cache: Hot, Seed: 3", {"cache": "hot", "seed": 3}),
        ("threads: 1,All, device: CPU", {"threads": [1, "all"]}),
        ("contenders: GGML, Dot", {"contenders": ["ggml", "dot"]}),
    ],
)
def test_settings_as_people_type_them_give_the_same_jobs(project, typed, clean):
    files = [job.file for job in jobs(project, **clean)]
    assert [job.file for job in jobs(project, **parse_settings(typed, ""))] == files
    assert [job.file for job in jobs(project)] != files or "threads" in clean


@pytest.mark.parametrize("name", ["fusion.yml", "fusion.YAML", "fusion.yaml.txt"])
def test_a_params_file_is_found_by_any_usual_name_and_litter_is_not(project, name):
    names = study_names(project)
    Path("params/._fusion.yaml").write_bytes(b"\0\5\26\7")
    Path("params/fusion.yaml~").touch()
    Path("params/fusion.yaml").rename(f"params/{name}")
    assert study_names(project) == names
    assert "fusion" in CliRunner().invoke(app, ["figures", "--dry-run", "--study=fusion"]).stdout
    Path("params/fusion.yaml").touch()
    assert re.search("both fusion.* and fusion.* are there", refusal("--study", "fusion"))


def test_profiles(project):
    counts = {name: len(jobs(project, name)) for name in ("quick", "default", "paper")}
    assert counts == {"quick": 1, "default": 6, "paper": 6}
    assert jobs(project, "paper", rounds=7)[0].parameters["rounds"] == 7


def test_a_job_is_reused_only_if_nothing_that_it_measures_changed(project):
    def key(**overrides):
        return jobs(project, **{"shapes": "64x256"} | overrides)[0].file

    def edit(old, new):
        notebook = project / "notebooks/bit_scaling.ipynb"
        assert old in notebook.read_text()
        notebook.write_text(notebook.read_text().replace(old, new))

    first = key()
    assert key(figure={"width": 7}) == key(shapes="64x256, 32x256") == first
    assert first not in (key(seed=1), key(formats="q4_0"), key(rounds=7))
    edit("plots.findings(mine)", "plots.findings(everyone)")
    assert key() == first
    edit("halves = ", "halves =  ")
    assert key() != first


def test_make_passes_text_as_text(tmp_path):
    (tmp_path / "bin").mkdir()
    program = tmp_path / "bin/qkernels"
    program.write_text(f"#!{sys.executable}\nimport sys\nprint(*sys.argv[1:], sep='\\n')")
    program.chmod(0o700)
    (tmp_path / ".installed").touch()
    text = 'my `model`\'s "$(shell false) $HOME"; #1.gguf'
    make = [
        "make",
        "-s",
        "-C",
        Path(__file__).parents[1],
        "figures",
        f"VENV={tmp_path}",
        "DRY_RUN=1",
    ]
    environment = {"PATH": os.environ["PATH"], "NAME": "the-host"}
    output = subprocess.check_output([*make, f"SHAPES={text}"], env=environment, text=True)
    assert output.splitlines() == ["figures", f"--shapes={text}", "--dry-run"]
    misspelt = subprocess.run(
        [*make, "SHAPE=8x32"], env=environment, text=True, capture_output=True
    )
    assert misspelt.returncode
    assert "unknown variable SHAPE" in misspelt.stderr


def test_a_setting_reaches_the_studies_that_know_it(project):
    names, settings = ["bit_scaling", "format_survey"], {"paper_formats": ["int2g64"], "seed": 3}
    scaling, survey = several_studies(project, names, "quick", settings)
    assert (scaling.values["paper_formats"], survey.values["seed"]) == (["int2g64"], 3)
    assert "paper_formats" not in survey.values
    with Path(FILE).open("a") as file:
        file.write("  mine: {rounds: 7}\n")
    chosen = several_studies(project, study_names(project), "mine", {})
    assert [study.name for study in chosen] == ["bit_scaling"]


def test_a_model_out_of_reach_is_skipped_unless_it_is_all_there_is(project, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    for choice in (["--study", "format_survey", "--profile", "paper"], ["--device", "cpu"]):
        outcome = CliRunner().invoke(app, ["figures", "--dry-run", *choice])
        assert outcome.exit_code == 0
        assert "4096x4096" in outcome.stdout
        assert "model.layers" not in outcome.stdout
        assert re.search("warning: format_survey skips a model: .*SmolLM2.*no net", outcome.stderr)
    assert "no network" in refusal("--shapes", "owner/model")


def test_the_survey_takes_exact_formats_and_minds_only_the_blocks_of_those_it_runs(project):
    chosen = ["--shapes", "64x576", "--set", "formats: [q4_0], exact_formats: [q4_0, q4_k]"]
    outcome = CliRunner().invoke(app, ["figures", "--dry-run", "--study", "format_survey", *chosen])
    assert outcome.exit_code == 0
    assert "64x576" in outcome.stdout


def test_bit_scaling_minds_the_blocks_of_its_exact_formats(project):
    chosen = "formats: [q4_0], paper_formats: [], exact_formats: [q4_k]"
    refused = refusal("--study", "bit_scaling", "--shapes", "64x576", "--set", chosen)
    assert "take q4_k out of exact_formats" in refused
