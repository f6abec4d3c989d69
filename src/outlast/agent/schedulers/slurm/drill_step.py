"""A step that `drill --sbatch` runs in the drilled job, as `drill_step SIGNAL`. It names the process that it hit."""

from __future__ import annotations

import os
import signal
import sys
import time

from ....base.process import ownership, procs
from ....base.process.procs import Process

HIT = "outlast hit "
LASTING_SECONDS = 1.0  # a process that is gone by then was only a `sleep` or the like
_NOT_THE_WORKLOAD = ("srun", "slurmstepd", "tee")
_SCRIPT = "slurm_script"  # the name of Slurm's copy of it


def _of_our_job() -> list[Process]:
    """On this node, and apart from this step."""

    def is_same(pid: int, name: str) -> bool:
        return procs.variable(pid, name) == os.environ.get(name)

    marked = procs.marked("SLURM_JOB_ID", os.environ["SLURM_JOB_ID"])
    ours = (each for each in marked if is_same(each.pid, "SLURM_JOB_ID"))
    return [each for each in ours if not is_same(each.pid, "SLURM_STEP_ID") and each.name not in _NOT_THE_WORKLOAD]


def _busyness(process: Process) -> tuple[bool, int]:
    """The batch script's own shell comes last. The kernel counts these nanoseconds even where its ticks are all 0."""
    is_the_script = _SCRIPT.encode() in procs.read(process.pid, "cmdline")
    nanoseconds = procs.read(process.pid, "schedstat").split()[:1]
    return not is_the_script, int(nanoseconds[0]) if nanoseconds else round(process.cpu_seconds * 1e9)


def main() -> None:
    before = {(process.pid, process.born) for process in _of_our_job()}
    time.sleep(LASTING_SECONDS)
    lasting = [process for process in _of_our_job() if (process.pid, process.born) in before]
    if not lasting:
        sys.exit("the job has no process on this node")
    victim = max(lasting, key=_busyness)
    print(f"{HIT}{victim.name} (process {victim.pid})", flush=True)
    ownership.send(victim, signal.Signals[sys.argv[1]])
