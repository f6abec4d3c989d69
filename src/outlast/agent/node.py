"""What this node has, and how much of it is ours."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..protocol.messages import Setup
from . import slurm

NVIDIA_SMI_SECONDS = 30


class Share(NamedTuple):
    """An agent's part of its node. Memory is in MB."""

    cpus: int
    mem: int
    gpus: list[str]


def cpus_here() -> int:
    return len(os.sched_getaffinity(0))


def mem_here() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20


def gpus_here() -> list[str]:
    """The ids that CUDA_VISIBLE_DEVICES would take."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        named = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return [gpu.strip() for gpu in named if gpu.strip() not in ("", "-1", "NoDevFiles")]
    import subprocess

    try:
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"(?m)^ *(\d+) *$", answer.stdout)


def share(setup: Setup) -> Share:
    if not setup.in_job:
        return Share(setup.cpus or cpus_here(), mem_here(), gpus_here() if setup.wants_gpus else [])
    cpus = slurm.cpus_on_node() or cpus_here()
    gpus = gpus_here() if "CUDA_VISIBLE_DEVICES" in os.environ else []
    return Share(min(cpus, setup.cpus or cpus), slurm.mem_on_node(cpus) or setup.mem or mem_here(), gpus)


class OomCounter:
    """How many processes the kernel has killed for memory in our control group, where it says."""

    def __init__(self, cgroups: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> None:
        self._path = None
        try:
            with open(membership) as file:
                groups = [line.rstrip("\n").split(":", 2) for line in file]
        except OSError:
            return
        paths = [f"{cgroups}/memory{path}/memory.oom_control" for _, kinds, path in groups if kinds == "memory"]
        paths += [f"{cgroups}{path}/memory.events" for _, kinds, path in groups if not kinds]
        self._path = next(filter(os.path.exists, paths), None)

    def read(self) -> int:
        if self._path is None:
            return 0
        try:
            with open(self._path, "rb", buffering=0) as file:
                found = re.search(rb"oom_kill (\d+)", file.read())
        except OSError:
            return 0
        return int(found[1]) if found else 0
