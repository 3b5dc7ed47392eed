"""A Slurm cluster of this one machine, from Debian's packages. `make slurm` runs this.

It has a key of its own, and all its state in one folder. The partition "urgent" pre-empts "main".
"""

import getpass
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

SETTINGS = """
ClusterName=local
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MpiDefault=none
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
EnforcePartLimits=ALL
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores} RealMemory={megabytes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return found


@contextmanager
def running():
    """Gives the value for SLURM_CONF."""
    with ExitStack() as stack:
        # A socket's path must be short, so this is not under a test's own folder.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        facts = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser()}
        facts |= {"ports": [_free_port(), _free_port()], "cores": os.cpu_count()}
        facts |= {"megabytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20}
        (settings := folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, **facts))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        environment = os.environ | {"SLURM_CONF": str(settings)}

        def start(name, *arguments):
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            command = [f"/usr/sbin/{name}", *arguments]
            daemon = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        stack.callback(subprocess.run, ["scancel", "--me"], env=environment)
        state = ["sinfo", "--noheader", "--format=%t"]
        until(lambda: b"idle" in subprocess.run(state, capture_output=True, env=environment).stdout)
        yield str(settings)


if __name__ == "__main__":
    with running() as path:
        print(f"Slurm is up. In another shell: export SLURM_CONF={path}\nPress Enter to stop it.")
        sys.stdin.readline()
