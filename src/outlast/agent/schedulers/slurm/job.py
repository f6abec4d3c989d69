"""What Slurm's variables say of the job that an agent is in."""

from __future__ import annotations

import math
import os
import re
import signal
from collections.abc import Callable

from ....base import hostlist
from ....base.process.signals import SIGNALLED
from ....protocol.messages import Setup
from ...helpers import Call, Routine
from ...node.own_code import OwnCode
from ...node.scratch import Scratch
from ...node.share import Devices, Share, cpus_here, mem_here, named_gpus
from ..job import Confine, Job
from .steps import Steps

# They describe the agent's job or step, and Lightning, DataTrove and others would take them for the task's.
# `steps` gives a task its own values of those that say how large it is.
_HIDDEN = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS\w*|TASKS_PER_NODE|TASK_PID|ARRAY_\w+|STEP\w*"
    r"|SRUN_COMM_\w+|LAUNCH_NODE_IPADDR|DISTRIBUTION|MEM_PER_\w+|JOB_GPUS|JOB_CPUS_PER_NODE|TRES_PER_TASK|GPUS\w*"
    r"|NO_KILL)$"
)
_UNSTATED_MB = 1  # what Slurm says of a node whose RealMemory was never set
_RESULT_DELAY, _RESULT_DELAY_IF_PREEMPTIBLE = 0.5, 2.0
_SIGNAL_TRIES, _SIGNAL_SECONDS = 3, 30.0
_FOR_EVER = str(2**31 - 1)


class SlurmJob(Job):
    """The agent is its batch script, or one of its steps."""

    scheduler, prefix = "Slurm", "SLURM_"
    step_command, step_daemon = "srun", "slurmstepd"
    id_variable, node_variable = "SLURM_JOB_ID", "SLURMD_NODENAME"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.id = os.environ.get(self.id_variable)
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        self.unique_id, self.restarts = "_".join(filter(None, element)) or self.id or "", _number("SLURM_RESTART_COUNT")

    @staticmethod
    def is_hidden(name: str) -> bool:
        """In a batch script, a binding is one that the user has set for steps."""
        return bool(_HIDDEN.match(name)) or (name.startswith("SLURM_CPU_BIND") and _is_in_a_step())

    @staticmethod
    def shows_oom(log: bytes) -> bool:
        return shows_slurm_oom(log, os.environ.get("SLURM_JOB_ID"))

    @property
    def result_delay(self) -> float:
        return _RESULT_DELAY_IF_PREEMPTIBLE if self.setup.preemptible else _RESULT_DELAY

    def nodes(self) -> list[str]:
        return hostlist.expand(os.environ.get("SLURM_JOB_NODELIST", ""))

    def cpus(self, most: int | None) -> int:
        cpus = _number("SLURM_CPUS_ON_NODE") or cpus_here()
        return min(cpus, most or cpus)

    def share(self) -> Share:
        gpus = named_gpus() or []
        mem = _mem_on_node(self.cpus(None), len(gpus)) or min(self.setup.mem or mem_here(), mem_here())
        return Share(self.cpus(self.setup.cpus), mem, gpus)

    def gpu_numbers(self) -> list[str]:
        return os.environ.get("SLURM_STEP_GPUS" if _is_in_a_step() else "SLURM_JOB_GPUS", "").split(",")

    def confiner(self, scratch: Scratch, code: OwnCode, share: Share, devices: Devices) -> Confine:
        nodes, counts_memory = _number("SLURM_JOB_NUM_NODES") or 1, _mem_on_node(share.cpus, len(share.gpus)) > 0
        steps = Steps(scratch, code, share, devices, self.setup.binds_cpus, nodes, counts_memory, self.gpu_numbers())
        return steps.confine

    def signal_steps(self, number: int) -> Routine:
        for _ in range(_SIGNAL_TRIES):
            if (yield Call(["scancel", f"--signal={number}", self.unique_id], _SIGNAL_SECONDS)).code == 0:
                return

    def preemption_watch(self, node: str, announced: Callable[[], None]) -> Routine | None:
        """With a `GraceTime`, Slurm sends TERM to the job's steps alone."""
        return _keep_a_step(node, announced) if self.setup.preemptible and not _is_in_a_step() else None


def _keep_a_step(node: str, announced: Callable[[], None]) -> Routine:
    """It does nothing. If it cannot start, the preemption is only noticed when the grace is over."""
    step = ["--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", f"--nodelist={node}", "--mpi=none"]
    answer = yield Call(["srun", *step, "--input=none", "--job-name=outlast-watch", "sleep", _FOR_EVER], math.inf)
    if answer.code == SIGNALLED + signal.SIGTERM:
        announced()


def as_outside_a_job() -> dict[str, str]:
    """Our variables, without those that sbatch would take for options."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name == "SLURM_CONF"}


def shows_slurm_oom(output: bytes, job_id: str | None) -> bool:
    """Killed by its cgroup, or by Slurm's own polling where a site has none.

    slurmstepd's lines begin with its name, or from 25.05 with the time; with --label, a rank comes before that.
    Lines that name only other jobs are from an old log that the task has printed.
    """
    if b"kill event" not in output and b"memory limit" not in output:
        return False
    words = rb".*(oom[-_]kill event|[Ee]xceeded (job |step )?memory limit).*"
    speaker = rb"(?m)^( *\d+: )?(slurmstepd\S*|srun:|\[\d[^]\n]*\]) (error: )?"
    lines = b"\n".join(found[0] for found in re.finditer(speaker + words, output))
    jobs = re.findall(rb"(?:StepId=|[Ss]tep |[Jj]ob )(\d+)", lines)
    return bool(lines) and not (jobs and job_id and job_id.encode() not in jobs)


def _is_in_a_step() -> bool:
    """And not the batch script, whose step has a number below zero in later releases."""
    return os.environ.get("SLURM_STEP_ID", "").isdigit()


def _mem_on_node(cpus: int, gpus: int) -> int:
    """In MB; 0 if Slurm does not say."""
    for name, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_GPU", gpus), ("SLURM_MEM_PER_CPU", cpus)):
        if (mem := _number(name) * count) > _UNSTATED_MB:
            return mem
    return 0


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0
