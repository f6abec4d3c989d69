"""What this node has, how much of it is ours, and how a task is told which GPUs are its own."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ...protocol.programs import GPU_VARIABLES
from . import cgroups

NVIDIA_SMI_SECONDS = 30


class Share(NamedTuple):
    """An agent's part of its node. Memory is in MB."""

    cpus: int
    mem: int
    gpus: list[str]


def cpus_here() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, cgroups.cpu_limit() or allowed)


def mem_here() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    return min(physical, cgroups.memory_limit_mb() or physical)


def gpus_here() -> list[str]:
    """The ids that CUDA_VISIBLE_DEVICES, or another maker's variable, would take."""
    if (named := named_gpus()) is not None:
        return named
    import subprocess

    try:
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=NVIDIA_SMI_SECONDS, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"(?m)^ *(\d+) *$", answer.stdout)


_NONE = ("", "-1", "NoDevFiles")
_CUDA, _ROCR = GPU_VARIABLES[:2]
_AFTER_ROCR = (_CUDA, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")  # AMD's runtime counts these within that list
_AMD_DRIVER = "/dev/kfd"


def named_gpus() -> list[str] | None:
    """Those that our own environment names. None if it names none, not even by an empty list."""
    return next((_ids_in(name) for name in GPU_VARIABLES if name in os.environ), None)


def _ids_in(variable: str) -> list[str]:
    return [gpu.strip() for gpu in os.environ[variable].split(",") if gpu.strip() not in _NONE]


class Devices:
    """Narrows each variable that we were given, as the scheduler would have for a job of the task's size."""

    def __init__(self) -> None:
        self._ours = named_gpus() or []
        given = {name: _ids_in(name) for name in GPU_VARIABLES if name in os.environ}
        self._lists = {name: ids for name, ids in given.items() if len(ids) == len(self._ours)}
        is_amd = _ROCR in self._lists and os.path.exists(_AMD_DRIVER)
        self.counted_from_0 = [name for name in _AFTER_ROCR if is_amd and name in self._lists]
        self.names = list(self._lists) or [_CUDA]  # that every task gets
        self._without = dict.fromkeys([_CUDA, *self._lists], "")

    def variables(self, gpus: list[str]) -> dict[str, str]:
        if not gpus:
            return self._without
        if not self._lists:  # they were found by nvidia-smi
            return {_CUDA: ",".join(gpus)}
        places = [self._ours.index(gpu) for gpu in gpus]
        narrowed = {name: ",".join(ids[place] for place in places) for name, ids in self._lists.items()}
        return narrowed | dict.fromkeys(self.counted_from_0, ",".join(map(str, range(len(gpus)))))
