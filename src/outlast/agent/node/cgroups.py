"""What our control group allows, as a container or a login node imposes it, in either version of cgroups."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

CGROUPS, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def memory_limit_mb(cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> int | None:
    """The lowest of our group's and of those above it."""
    folders = _with_those_above("memory", cgroups, membership)
    texts = (
        _read(f"{folder}/{name}").strip() for folder in folders for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(text) // 2**20 for text in texts if text.isdigit()), default=None)


def cpu_limit(cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> int | None:
    """The lowest quota of our group's and of those above it, rounded up to whole CPUs."""
    limits = []
    for folder in _with_those_above("cpu", cgroups, membership):
        text = _read(f"{folder}/cpu.max") or _read(f"{folder}/cpu.cfs_quota_us") + _read(f"{folder}/cpu.cfs_period_us")
        if found := re.fullmatch(r"(\d+)\s(\d+)\s*", text):
            limits.append(math.ceil(int(found[1]) / int(found[2])))
    return min(limits, default=None)


class OomCounter:
    """How many processes the kernel has killed for memory in our control group, where it says."""

    def __init__(self, cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> None:
        names = ("memory.oom_control", "memory.events")
        paths = (f"{folder}/{name}" for folder in _own_folders("memory", cgroups, membership) for name in names)
        self._path = next(filter(os.path.exists, paths), None)

    def read(self) -> int:
        found = re.search(r"oom_kill (\d+)", _read(self._path)) if self._path else None
        return int(found[1]) if found else 0


def _own_folders(controller: str, cgroups: str, membership: str) -> list[str]:
    """Those that may be the controller's: version 1's first."""
    groups = [line.split(":", 2) for line in _read(membership).splitlines()]
    first = [f"{cgroups}/{controller}{path}" for _, kinds, path in groups if controller in kinds.split(",")]
    return first + [f"{cgroups}{path}" for _, kinds, path in groups if not kinds]


def _with_those_above(controller: str, cgroups: str, membership: str) -> Iterator[str]:
    for own in _own_folders(controller, cgroups, membership):
        folder = os.path.normpath(own)
        while folder.startswith(cgroups):
            yield folder
            folder = os.path.dirname(folder)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
