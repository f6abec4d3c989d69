"""How fast sharded stages get through their rows."""

from __future__ import annotations

from collections import deque

from ..protocol.summary import RowProgress, StageSummary

WINDOW_SECONDS, LEAST_SAMPLES = 600.0, 20


class RowRates:
    """Over the last ten minutes or so. A rate changes only when rows are done, so an idle summary stays as it is."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[tuple[float, int]]] = {}

    def add_to(self, stages: list[StageSummary], now: float) -> None:
        for stage in stages:
            if stage.rows and (stage.counts.running or stage.name in self._samples):
                self._measure(stage.rows, self._samples.setdefault(stage.name, deque()), now)

    def _measure(self, rows: RowProgress, samples: deque[tuple[float, int]], now: float) -> None:
        if samples and rows.done < samples[0][1]:  # attempts were lost, and their rows with them
            samples.clear()
        if not samples or samples[-1][1] != rows.done:
            samples.append((now, rows.done))
        while len(samples) > LEAST_SAMPLES and samples[-1][0] - samples[0][0] > WINDOW_SECONDS:
            samples.popleft()
        seconds, gained = samples[-1][0] - samples[0][0], samples[-1][1] - samples[0][1]
        if seconds > 0 and gained > 0:
            rows.per_second = float(f"{gained / seconds:.3g}")
            rows.seconds_left = None if rows.total is None else round((rows.total - rows.done) / rows.per_second)
