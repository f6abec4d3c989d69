"""What tasks ask for, and what nodes have."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..base.io.records import Json
from ..base.text import duration, megabytes, plural

GPU_DIGITS = 3  # of a part of a GPU. Sums are rounded to as many, so that they come out the same in any order


def parts_in(room: float, part: float) -> int:
    """How many such parts fit in that much of one GPU."""
    return int(round(room * 10**GPU_DIGITS) // round(part * 10**GPU_DIGITS))


def gpu_to_share(loads: Mapping[str, float], part: float) -> str | None:
    """The fullest that has room, which leaves whole GPUs for the tasks that need them."""
    with_room = (gpu for gpu, load in loads.items() if parts_in(1 - load, part) > 0)
    return max(with_room, key=loads.__getitem__, default=None)


class Resources(NamedTuple):
    """What a task asks of each of its nodes. Memory is in MB, time in seconds."""

    cpus: int = 1
    mem: int | None = None
    gpus: float = 0  # a whole number, or a part of one
    gpu_type: str | None = None
    nodes: int = 1
    time: float | None = None
    host: str | None = None
    max_mem: int | None = None
    max_time: float | None = None

    def to_json(self) -> Json:
        return {key: value for key, value in self._asdict().items() if value is not None}

    @classmethod
    def from_json(cls, data: Json) -> Resources:
        return cls(**{key: value for key, value in data.items() if key in cls._fields})

    @property
    def shares_a_gpu(self) -> bool:
        return 0 < self.gpus < 1

    def gpus_for(self, tasks: int) -> int:
        """The whole GPUs that so many such tasks take."""
        return math.ceil(tasks / parts_in(1, self.gpus)) if self.shares_a_gpu else int(tasks * self.gpus)

    def describe(self) -> str:
        parts = [plural(self.cpus, "CPU")]
        if self.mem:
            parts.append(f"{megabytes(self.mem)} of memory")
        gpu = f"{self.gpu_type} GPU" if self.gpu_type else "GPU"
        if self.gpus:
            parts.append(f"{self.gpus:g} of one {gpu}" if self.shares_a_gpu else plural(int(self.gpus), gpu))
        return (
            ", ".join(parts)
            + (f" on each of {self.nodes} nodes" if self.nodes > 1 else "")
            + (f" on {self.host}" if self.host else "")
            + (f" for {duration(self.time)}" if self.time else "")
        )


class Capacity(NamedTuple):
    """What a node, or an agent's share of one, has."""

    cpus: int
    mem: int
    gpus: float  # only what is left free can be other than a whole number

    def holds(self, size: Resources) -> bool:
        return size.cpus <= self.cpus and (size.mem or 0) <= self.mem and size.gpus <= self.gpus

    def slots(self, size: Resources) -> int:
        """How many such tasks fit at once."""
        count = self.cpus // size.cpus
        if size.mem:
            count = min(count, self.mem // size.mem)
        if size.shares_a_gpu:
            whole, rest = divmod(self.gpus, 1)
            count = min(count, int(whole) * parts_in(1, size.gpus) + parts_in(rest, size.gpus))
        elif size.gpus:
            count = min(count, int(self.gpus // size.gpus))
        return max(count, 0)

    def less(self, size: Resources, count: int = 1) -> Capacity:
        gpus = round(self.gpus - size.gpus * count, GPU_DIGITS)
        return Capacity(self.cpus - size.cpus * count, self.mem - (size.mem or 0) * count, gpus)

    def describe(self) -> str:
        return f"{plural(self.cpus, 'CPU')}, {megabytes(self.mem)} of memory and {plural(int(self.gpus), 'GPU')}"
