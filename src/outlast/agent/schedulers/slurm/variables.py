"""Slurm's variables, as an agent inside a job reads and hides them."""

from __future__ import annotations

import os
import re
import signal

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # that `scancel --batch --signal` means for a batch script
# They describe the agent's job or step, and Lightning, DataTrove and others would take them for the task's.
# `steps` gives a task its own values of those that say how large it is.
_HIDDEN = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS\w*|TASKS_PER_NODE|TASK_PID|ARRAY_\w+|STEP\w*"
    r"|SRUN_COMM_\w+|LAUNCH_NODE_IPADDR|DISTRIBUTION|MEM_PER_\w+|JOB_GPUS|JOB_CPUS_PER_NODE|TRES_PER_TASK|GPUS\w*"
    r"|NO_KILL)$"
)
_UNSTATED_MB = 1  # what Slurm says of a node whose RealMemory was never set


def is_hidden_from_tasks(name: str) -> bool:
    """In a batch script, a binding is one that the user has set for steps."""
    return bool(_HIDDEN.match(name)) or (name.startswith("SLURM_CPU_BIND") and is_in_a_step())


def is_in_a_step() -> bool:
    """And not the batch script, whose step has a number below zero in later releases."""
    return os.environ.get("SLURM_STEP_ID", "").isdigit()


def node_name() -> str | None:
    return os.environ.get("SLURMD_NODENAME")


def job_nodes() -> int:
    return _number("SLURM_JOB_NUM_NODES") or 1


def cpus_on_node() -> int:
    """0 if Slurm does not say."""
    return _number("SLURM_CPUS_ON_NODE")


def mem_on_node(cpus: int, gpus: int) -> int:
    """In MB; 0 if Slurm does not say."""
    for name, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_GPU", gpus), ("SLURM_MEM_PER_CPU", cpus)):
        if (mem := _number(name) * count) > _UNSTATED_MB:
            return mem
    return 0


def gpu_indices() -> list[str]:
    """The node's own numbers for the job's GPUs, which a job whose devices are confined sees from 0."""
    return os.environ.get("SLURM_STEP_GPUS" if is_in_a_step() else "SLURM_JOB_GPUS", "").split(",")


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0
