"""What an attempt uses of its node."""

from __future__ import annotations

import resource
from typing import NamedTuple

IDLE_BELOW = 1.0  # per cent
IDLE_AFTER = 10.0  # a sample covers a second at most, so a shorter stretch of idle ones may be chance


class GpuLoad(NamedTuple):
    """An attempt's own load on one GPU. What cannot be told from its neighbours' is None."""

    utilisation: float | None
    memory_mb: float | None


class GpuUsage:
    """The samples of an attempt's GPUs."""

    def __init__(self, gpus: list[str], began: float) -> None:
        self._samples, self._sum = 0, 0.0
        self._busy_at = dict.fromkeys(gpus, began)  # when each was last not seen idle
        self._idle: set[str] = set()  # at the latest sample
        self._earlier_idle_seconds = 0.0  # of all the GPUs together
        self.latest = GpuLoad(None, None)  # the mean utilisation, and the most memory on any one
        self.peak_memory_mb = 0.0

    @property
    def mean_utilisation(self) -> float | None:
        return round(self._sum / self._samples, 1) if self._samples else None

    def add(self, loads: dict[str, GpuLoad], now: float) -> None:
        for gpu, load in loads.items():
            if load.utilisation is not None and load.utilisation < IDLE_BELOW:
                self._idle.add(gpu)
            else:
                self._earlier_idle_seconds += self.idle_stretches(now).get(gpu, 0)
                self._idle.discard(gpu)
                self._busy_at[gpu] = now
        known = [load.utilisation for load in loads.values() if load.utilisation is not None]
        memory = max((load.memory_mb for load in loads.values() if load.memory_mb is not None), default=None)
        self.latest = GpuLoad(sum(known) / len(known) if known else None, memory)
        self.peak_memory_mb = max(self.peak_memory_mb, memory or 0)
        if self.latest.utilisation is not None:
            self._samples, self._sum = self._samples + 1, self._sum + self.latest.utilisation

    def idle_stretches(self, now: float) -> dict[str, float]:
        """The GPUs that have been idle for a while, with the seconds."""
        return {gpu: now - self._busy_at[gpu] for gpu in self._idle if now - self._busy_at[gpu] > IDLE_AFTER}

    def idle_seconds(self, now: float) -> float:
        """So far, as a mean over its GPUs."""
        return (self._earlier_idle_seconds + sum(self.idle_stretches(now).values())) / len(self._busy_at)

    def make_up_for_pause(self, seconds: float) -> None:
        self._busy_at = {gpu: moment + seconds for gpu, moment in self._busy_at.items()}


class Usage:
    """Memory is in MB."""

    def __init__(self, gpus: list[str], now: float) -> None:
        self.cpu = self.peak_mb = 0.0
        self.mapped_mb = 0.0  # of files, which the kernel's peak counts and we do not
        self.oom_kills_before = 0  # the control group's count when it started
        self.gpus = GpuUsage(gpus, now) if gpus else None

    def add(self, of_a_child: resource.struct_rusage, own_peak_kb: int) -> None:
        self.cpu += of_a_child.ru_utime + of_a_child.ru_stime
        self.peak_mb = max(self.peak_mb, peak_mb(of_a_child, own_peak_kb) - self.mapped_mb)


def peak_mb(of_a_child: resource.struct_rusage, own_peak_kb: int) -> float:
    """0 if it is unknown, since a child starts out with its parent's figure."""
    return of_a_child.ru_maxrss / 1024 if of_a_child.ru_maxrss > own_peak_kb else 0
