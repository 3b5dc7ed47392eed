"""Jobs on a real Slurm, of this one machine."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import local_slurm
import pytest
import toy_study
from local_slurm import until
from toy_study import logged

from qkernels import results
from qkernels.runner.cluster import Cluster

FIGURES = ["figures", "--study", "toy", "--cluster", "test"]


@pytest.fixture
def slurm(monkeypatch):
    if not shutil.which("sbatch") or not Path("/usr/sbin/slurmd").exists():
        pytest.skip("apt-get install slurmctld slurmd slurm-client")
    with local_slurm.running() as settings:
        monkeypatch.setenv("SLURM_CONF", settings)
        yield lambda *command: subprocess.check_output(command, text=True)


def cluster(text):
    Path("params/clusters/test.yaml").write_text(text)


def test_a_preempted_task_goes_on_from_where_it_was(project, command, slurm):
    shapes = toy_study.write(project, 2)
    cluster(
        "sbatch: {--comment: \"it's mine\", time: '0:30:00'}\nsetup: export TOLD=$HF_HUB_OFFLINE!"
    )
    Path("hold 2x32").touch()

    def preempt():
        try:
            until(lambda: len(logged()) == 3)
            return slurm("scontrol", "show", "job"), slurm(
                "srun", "-p", "urgent", "--exclusive", "true"
            )
        finally:
            Path("hold 2x32").unlink()

    with ThreadPoolExecutor() as pool:
        preempting = pool.submit(preempt)
        run = command(*FIGURES)
    assert run.exit_code == 0, run.output
    for fact in ("Comment=it's mine", "TimeLimit=00:30:00", "OverSubscribe=NO"):
        assert fact in preempting.result()[0]
    assert [shape for event, shape, *_ in logged() if event == "start"] == [*shapes, "2x32"]
    assert {told for *_, told in logged()} == {"1!"}
    assert sorted(results.load(Path("outputs"), "toy")["shape"]) == shapes
    assert Path("outputs/box/toy/report.html").exists()


def test_hardware_is_judged_on_the_node_and_refusals_are_passed_on(project, command, slurm):
    toy_study.write(project, 1)
    cluster("cpu: {mem: 1G}\ngpu: {gpus-per-node: false, cpus-per-task: 1}")
    run = command(*FIGURES)
    assert run.exit_code == 1
    assert "on a node: params/toy.yaml: shapes: 1x32 at M=1 needs" in run.stderr
    assert "1 GiB is free" in run.stderr
    assert "asked for a GPU has none" in run.stderr
    cluster("sbatch: {partition: nowhere}")
    run = command(*FIGURES)
    assert run.exit_code == 2
    assert "invalid partition" in run.stderr


def test_a_login_node_needs_neither_the_gpu_nor_the_memory(project, command):
    cluster("gpu:\ncpu:")
    chosen = [
        "--study",
        "gpu_race,cpu_race",
        "--shapes",
        "4096000x4096000",
        "--set",
        "threads: 999",
    ]
    run = command("figures", "--cluster", "test", "--dry-run", *chosen)
    assert [line.split()[3:5] for line in run.stdout.splitlines()] == [
        ["gpu_race", "gpu"],
        ["cpu_race", "cpu"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wokers: 2", "wokers: unknown parameter; the known are workers"),
        ("cpu: {exclusive: false}", "takes a node to itself"),
        ("sbatch: {oversubscribe: true}", "takes a node to itself"),
        ('sbatch: {comment: "a\\nrm x"}', "no option of sbatch"),
        ("sbatch: {array: 1-4}", "sets array itself"),
    ],
)
def test_a_faulty_file_is_refused(project, command, text, message):
    cluster(text)
    run = command("figures", "--cluster", "test")
    assert run.exit_code == 2
    assert message in run.stderr


def test_the_example_loads_and_a_users_options_replace_the_usual(project):
    assert Cluster.load(project, "slurm").options("cpu")["exclusive"] is True
    cluster("gpu: {gres: 'gpu:a100:1', requeue: false}\ncpu: {mem-per-cpu: 2G}")
    settings = Cluster.load(project, "test")
    assert not {"gpus_per_node", "requeue"} & settings.options("gpu").keys()
    assert "mem" not in settings.options("cpu")
