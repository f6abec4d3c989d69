"""The metrics that a running attempt writes."""

from __future__ import annotations

import contextlib

from ...base.metrics import MetricsReader
from ...protocol.outcomes import Findings

LONGEST_PAUSE = 30.0
VALUES_EVERY, POINTS_EVERY = 1 / 30, 1 / 4  # of an attempt's age


class Reporter:
    """Follows one attempt's $OUTLAST_METRICS. The outbox only grows, so an older attempt tells less often."""

    def __init__(self, path: str) -> None:
        self.reader = MetricsReader(path)
        self.is_behind = False
        self._told: object = None
        self._values_due = self._points_due = 0.0

    def read(self, is_whole: bool = False) -> None:
        self.is_behind = False
        with contextlib.suppress(OSError):
            self.is_behind = self.reader.read(is_whole)

    def repeat(self) -> None:
        """For a new coordinator."""
        self._told, self._values_due, self._points_due = None, 0, 0

    def news(self, age: float) -> Findings | None:
        reader, with_points = self.reader, age >= self._points_due
        if age < self._values_due or not reader.total or self._told == (reader.offset, reader.total):
            return None
        self._told, self._values_due = (reader.offset, dict(reader.total)), age + min(age * VALUES_EVERY, LONGEST_PAUSE)
        if with_points:
            self._points_due = age + age * POINTS_EVERY
        return Findings(dict(reader.total), curves=reader.curves(with_points), first_steps=dict(reader.first_steps))
