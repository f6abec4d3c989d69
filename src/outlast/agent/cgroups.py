"""What our own control group says of memory, under either version of cgroups."""

from __future__ import annotations

import os
import re

CGROUPS, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _folders(cgroups: str, membership: str) -> list[str]:
    """Those that may be our memory controller's: version 1's first."""
    groups = [line.split(":", 2) for line in _read(membership).splitlines()]
    first = [f"{cgroups}/memory{path}" for _, kinds, path in groups if kinds == "memory"]
    return first + [f"{cgroups}{path}" for _, kinds, path in groups if not kinds]


def memory_limit_mb(cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> int | None:
    """The lowest of our group's and of those above it, which is what a container or a login node imposes."""
    limits = []
    for own in _folders(cgroups, membership):
        folder = os.path.normpath(own)
        while folder.startswith(cgroups):
            texts = (_read(f"{folder}/{name}").strip() for name in ("memory.max", "memory.limit_in_bytes"))
            limits += [int(text) // 2**20 for text in texts if text.isdigit()]
            folder = os.path.dirname(folder)
    return min(limits, default=None)


class OomCounter:
    """How many processes the kernel has killed for memory in our control group, where it says."""

    def __init__(self, cgroups: str = CGROUPS, membership: str = MEMBERSHIP) -> None:
        names = ("memory.oom_control", "memory.events")
        paths = (f"{folder}/{name}" for folder in _folders(cgroups, membership) for name in names)
        self._path = next(filter(os.path.exists, paths), None)

    def read(self) -> int:
        found = re.search(r"oom_kill (\d+)", _read(self._path)) if self._path else None
        return int(found[1]) if found else 0
