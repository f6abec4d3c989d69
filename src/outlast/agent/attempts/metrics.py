"""The metrics that a running attempt writes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from ...base.metrics import TOTAL_STEPS, Curve, MetricsReader, is_number, step_of
from ...protocol.outcomes import Findings

LONGEST_PAUSE = 30.0
VALUES_EVERY, POINTS_EVERY = 1 / 30, 1 / 4  # of an attempt's age


class _Sight(NamedTuple):
    """When the attempt was first seen at a step."""

    age: float
    step: float


class Reporter:
    """Follows one attempt's $OUTLAST_METRICS. The outbox only grows, so an older attempt tells less often.

    A new point of the `watched` curve is told at once. Those come ever more seldom by themselves.
    """

    def __init__(self, path: str, watched: str | None = None, ranked_by: Sequence[str] = ()) -> None:
        self.reader = MetricsReader(path, watched, ranked_by)
        self.is_behind = False
        self._first: _Sight | None = None
        self._latest: _Sight | None = None
        self.repeat()

    def read(self, is_whole: bool = False) -> None:
        self.is_behind = False
        with contextlib.suppress(OSError):
            self.is_behind = self.reader.read(is_whole)

    def repeat(self) -> None:
        """For a new coordinator."""
        self._told: object = None
        self._told_points: object = (0, False)
        self._told_curves: dict[str, Curve] = {}
        self._values_due = self._points_due = 0.0

    @property
    def has_new_points(self) -> bool:
        return self._told_points != self.reader.watched_points

    def news(self, age: float) -> Findings | None:
        """Call it at every heartbeat."""
        reader, with_points = self.reader, age >= self._points_due
        self._note_step(age)
        is_due = age >= self._values_due or self.has_new_points
        if not is_due or not reader.total or self._told == (reader.offset, reader.total):
            return None
        self._told, self._values_due = (reader.offset, dict(reader.total)), age + min(age * VALUES_EVERY, LONGEST_PAUSE)
        if with_points:
            self._points_due = age + age * POINTS_EVERY
        curves = reader.curves()
        brief = {key: self._brief(key, curve, with_points or key == reader.watched) for key, curve in curves.items()}
        self._told_points, self._told_curves = reader.watched_points, curves
        return Findings(
            dict(reader.total), curves=brief, first_steps=dict(reader.first_steps), diverged_at=reader.diverged_at
        )

    def seconds_left(self, age: float) -> float | None:
        """At its pace since its first step was seen, which leaves out the time that it took to start."""
        first, latest, total = self._first, self._latest, self.reader.total.get(TOTAL_STEPS)
        if not (first and latest and total is not None and is_number(total)) or latest.step == first.step:
            return None
        seconds_a_step = (latest.age - first.age) / (latest.step - first.step)
        return round(max(0.0, float(total - latest.step) * seconds_a_step - (age - latest.age)), 1)

    def _note_step(self, age: float) -> None:
        step = None if self.is_behind else step_of(self.reader.total)
        if step is None or (self._latest and step == self._latest.step):
            return
        if self._latest is None or step < self._latest.step:  # it counts from the start again
            self._first = _Sight(age, step)
        self._latest = _Sight(age, step)

    def _brief(self, key: str, curve: Curve, with_points: bool) -> Curve:
        """The coordinator keeps what is left out."""
        brief, told = curve.copy(), self._told_curves.get(key)
        brief["points"] = curve["points"] if with_points else []
        if told and told.get("at_low") == curve.get("at_low"):
            brief.pop("at_low", None)
        if told and told.get("at_high") == curve.get("at_high"):
            brief.pop("at_high", None)
        return brief
