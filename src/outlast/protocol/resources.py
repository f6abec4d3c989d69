"""What tasks ask for, and what nodes have."""

from __future__ import annotations

from typing import NamedTuple

from ..base.records import Json
from ..base.text import duration, megabytes, plural


class Resources(NamedTuple):
    """What a task asks of each of its nodes. Memory is in MB, time in seconds."""

    cpus: int = 1
    mem: int | None = None
    gpus: int = 0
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
        return cls(**data)

    def describe(self) -> str:
        parts = [plural(self.cpus, "CPU")]
        if self.mem:
            parts.append(f"{megabytes(self.mem)} of memory")
        if self.gpus:
            parts.append(plural(self.gpus, f"{self.gpu_type} GPU" if self.gpu_type else "GPU"))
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
    gpus: int

    def holds(self, size: Resources) -> bool:
        return size.cpus <= self.cpus and (size.mem or 0) <= self.mem and size.gpus <= self.gpus

    def slots(self, size: Resources) -> int:
        """How many such tasks fit at once."""
        count = self.cpus // size.cpus
        if size.mem:
            count = min(count, self.mem // size.mem)
        if size.gpus:
            count = min(count, self.gpus // size.gpus)
        return max(count, 0)

    def less(self, size: Resources, count: int = 1) -> Capacity:
        return Capacity(
            self.cpus - size.cpus * count, self.mem - (size.mem or 0) * count, self.gpus - size.gpus * count
        )

    def describe(self) -> str:
        return f"{plural(self.cpus, 'CPU')}, {megabytes(self.mem)} of memory and {plural(self.gpus, 'GPU')}"
