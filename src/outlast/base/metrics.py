"""What tasks report through OUTLAST_METRICS."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from typing import TypedDict

from .io.records import Json

CUT_OFF = "answers_cut_off"
SUMMED = ("rows", "input_tokens", "output_tokens", "model_load_seconds", CUT_OFF)
ROW_COUNTS = ("rows_written", "rows_filtered", "rows_dropped_by_error")
RESUMED = ("rows_resumed", "seconds_resumed")  # what earlier attempts of a `map` had saved
STEPS = ("step", "epoch")  # the first of these on a line says where on a curve its values are
TOTAL_STEPS = "total_steps"
MAX_KEYS, MOST_CURVES, MOST_POINTS, MOST_AT_A_PEAK = 200, 16, 64, 24
_LONGEST_PLAIN_TEXT = 300
_NUMBER_IN_TEXT = re.compile(r"\s*(\w+\()?\[?[-+]?\.?\d[\d.,eE+-]*(\s*%|[\]),].*)?\s*")  # "0.3", "93%" or "tensor(0.3)"
SLICE_BYTES = 1 << 20
MAX_LINE_BYTES = 65536
_LARGEST_NUMBER = 1e300  # so that sums stay finite
_NUMBER = re.compile(r" *[0-9]{1,18}(\.[0-9]+)? *")  # as a shell script quotes it
_KNOWN_BY_BYTES = 256  # kept from either end of what has been read, to tell when the file is written anew


def fold(total: Json, entry: Json) -> None:
    """Add an entry to `total`. Those in `SUMMED` add up, and for the others the last value wins."""
    for key, value in entry.items():
        if key in SUMMED:
            if is_number(value):
                total[key] = total.get(key, 0) + value
        elif key in total or len(total) < MAX_KEYS:
            total[key] = value


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < _LARGEST_NUMBER


def hides_a_number(value: object) -> bool:
    """A task with such a value would be ranked last, however good it is. One with a word such as "n/a" may be."""
    if isinstance(value, str):
        return bool(_NUMBER_IN_TEXT.fullmatch(value))
    return isinstance(value, (list, dict)) and bool(value)


class _Sample(TypedDict):
    """What every curve has."""

    low: float
    high: float
    points: list[list[float]]  # step and value


class Curve(_Sample, total=False):
    """The history of one metric. Its extremes are exact, and its points are a sample."""

    at_low: Json  # the other metrics of the step that had the lowest value
    at_high: Json


def step_of(entry: Json) -> float | None:
    return next((entry[name] for name in STEPS if is_number(entry.get(name))), None)


class _Steps:
    """Gathers the lines of one step. They follow each other, but may lie in two slices of the file."""

    def __init__(self) -> None:
        self._entries: list[Json] = []
        self._rows: dict[int, Json] = {}  # of the slice's first and last line. The last goes on growing

    def take(self, entries: list[Json]) -> None:
        if not entries:
            return
        earlier, self._entries = self._rows.get(len(self._entries) - 1), entries
        self._rows = {}
        if earlier and step_of(earlier) is not None and step_of(earlier) == step_of(entries[0]):
            earlier.update(self._row(0))
            self._rows[0] = earlier
        self._rows[len(entries) - 1] = self._row(len(entries) - 1)

    def row_of(self, entry: Json) -> Json:
        return self._row(self._entries.index(entry))

    def _row(self, place: int) -> Json:
        entries, step = self._entries, step_of(self._entries[place])
        first = last = place
        while step is not None and first > 0 and step_of(entries[first - 1]) == step:
            first -= 1
        while step is not None and last + 1 < len(entries) and step_of(entries[last + 1]) == step:
            last += 1
        row = self._rows.get(first) or self._rows.get(last)
        return row or {key: value for entry in entries[first : last + 1] for key, value in entry.items()}


class _Series:
    """Keeps every value, then every second, then every fourth, so that no more than `MOST_POINTS` are held."""

    def __init__(self, key: str, is_detailed: bool) -> None:
        self.count, self._stride, self._key, self._is_detailed = 0, 1, key, is_detailed
        self._low, self._high = math.inf, -math.inf
        self._at_low: Json = {}
        self._at_high: Json = {}
        self._points: list[list[float]] = []
        self._last: list[float] = []
        self.sampled = 0  # how many points it has ever kept

    def add(self, entries: list[Json], values: list[float], steps: _Steps) -> None:
        low, high = min(values), max(values)
        if self._is_detailed and low < self._low:
            self._at_low = steps.row_of(entries[values.index(low)])
        if self._is_detailed and high > self._high:
            self._at_high = steps.row_of(entries[values.index(high)])
        self._low, self._high = min(self._low, low), max(self._high, high)
        before, self.count = self.count, self.count + len(values)
        if not self._is_detailed:
            return
        while self.count > MOST_POINTS * self._stride:
            self._stride, self._points = self._stride * 2, self._points[::2]
        places = range(-before % self._stride, len(values), self._stride)
        self._points += (self._point(entries[place], before + place) for place in places)
        self._last, self.sampled = self._point(entries[-1], self.count - 1), self.sampled + len(places)

    def curve(self) -> Curve:
        points = self._points + [self._last] * (self._points[-1:] != [self._last]) if self._points else []
        curve = Curve(low=self._low, high=self._high, points=points)
        if self._is_detailed:
            curve["at_low"], curve["at_high"] = self._others(self._at_low), self._others(self._at_high)
        return curve

    def _point(self, entry: Json, place: int) -> list[float]:
        step = step_of(entry)
        return [place + 1 if step is None else step, float(f"{entry[self._key]:.5g}")]

    def _others(self, row: Json) -> Json:
        """Numbers, and texts as short as a path."""
        plain = (each for each in row.items() if each[0] not in (self._key, *SUMMED) and _is_plain(each[1]))
        return dict(
            sorted(plain, key=lambda each: (each[0] not in STEPS, not isinstance(each[1], str)))[:MOST_AT_A_PEAK]
        )


def _is_plain(value: object) -> bool:
    return is_number(value) or isinstance(value, bool) or (isinstance(value, str) and len(value) <= _LONGEST_PLAIN_TEXT)


class MetricsReader:
    """Folds the lines of a file that may still be growing, a slice at a time.

    Those that tasks are `ranked_by` are kept in full, however many others there are. The `watched` one of them has a
    curve from its first value on.
    """

    def __init__(self, path: str, watched: str | None = None, ranked_by: Sequence[str] = ()) -> None:
        self._path, self.watched, self._ranked_by = path, watched, ranked_by
        self._start_over()

    def _start_over(self) -> None:
        self.offset, self._first_bytes, self._last_bytes = 0, b"", b""
        self._series: dict[str, _Series] = {}
        self._steps = _Steps()
        self.diverged_at: float | None = None  # the step of the watched metric's last value, if that is not finite
        self._is_in_a_long_line = False
        self.total: Json = {}
        self.first_steps: dict[str, float] = {}
        self.bad_lines = 0  # that were not JSON objects
        self.odd = ""  # a key whose value had to be a number, and was not

    def curves(self) -> dict[str, Curve]:
        """Of the metrics whose last value does not say it all."""
        return {
            key: each.curve()
            for key, each in self._series.items()
            if each.count > 1 or self.total[key] is None or key == self.watched
        }

    @property
    def watched_points(self) -> tuple[int, bool]:
        """Changes whenever the watched curve has news for a pruner."""
        series = self._series.get(self.watched or "")
        return series.sampled if series else 0, self.diverged_at is not None

    def read(self, is_whole: bool = False) -> bool:
        """Whether there is more. Unless the file `is_whole`, a last line that has no end yet is left for later."""
        if not os.path.isfile(self._path):  # a pipe or a device would hold the reader for ever
            return False
        with open(self._path, "rb") as file:
            is_same = file.read(len(self._first_bytes)) == self._first_bytes
            file.seek(self.offset - len(self._last_bytes))
            if not is_same or file.read(len(self._last_bytes)) != self._last_bytes:  # it has been written anew
                self._start_over()
                file.seek(0)
            data = file.read(SLICE_BYTES)
        has_more = len(data) == SLICE_BYTES
        if has_more or not is_whole:
            data = data[: data.rfind(b"\n") + 1 or (SLICE_BYTES if has_more else 0)]
        if data:
            self._take_slice(data)
        return has_more

    def _take_slice(self, data: bytes) -> None:
        self.offset += len(data)
        self._first_bytes, self._last_bytes = self._first_bytes or data[:_KNOWN_BY_BYTES], data[-_KNOWN_BY_BYTES:]
        lines = [line for line in data.split(b"\n")[self._is_in_a_long_line :] if line.strip()]
        self._is_in_a_long_line = not data.endswith(b"\n")
        entries = parse_lines(lines)
        self.bad_lines += len(lines) - len(entries)
        self._steps.take(entries)
        for key in dict.fromkeys(itertools.chain.from_iterable(entries)):
            if key in SUMMED or key in self.total or key in self._ranked_by or len(self.total) < MAX_KEYS:
                self._take(key, [entry for entry in entries if key in entry])

    def _take(self, key: str, entries: list[Json]) -> None:
        values = [entry[key] for entry in entries]
        if key in SUMMED + ROW_COUNTS:
            values = list(map(_unquoted, values))
        is_usable = [type(value) in (int, float) and abs(value) < _LARGEST_NUMBER for value in values]
        numbers = list(itertools.compress(values, is_usable))
        others = (value for value, usable in zip(values, is_usable) if not usable and value is not None)
        if len(numbers) < len(values) and any(key in SUMMED or _is_not_finite(value) for value in others):
            self.odd = self.odd or key
        if key in SUMMED:
            fold(self.total, {key: sum(numbers)} if numbers else {})
            return
        self.total[key] = None
        with contextlib.suppress(RecursionError):
            self.total[key] = json.loads(json.dumps(values[-1]), parse_constant=lambda _: None)  # JSON has no nan
        if numbers and key in STEPS:
            self.first_steps.setdefault(key, numbers[0])
        if numbers and key not in (*ROW_COUNTS, *STEPS, TOTAL_STEPS):
            if key not in self._series:
                self._series[key] = _Series(key, len(self._series) < MOST_CURVES or key in self._ranked_by)
            self._series[key].add(list(itertools.compress(entries, is_usable)), numbers, self._steps)
        if key == self.watched:
            self.diverged_at = step_of(entries[-1]) if _is_not_finite(values[-1]) else None


def parse_lines(lines: list[bytes]) -> list[Json]:
    """Those that are JSON objects. All at once is several times quicker, and works if all are."""
    lines = [line for line in lines if len(line) <= MAX_LINE_BYTES]
    with contextlib.suppress(ValueError, RecursionError):
        entries: list[Json] = json.loads(b"[%b]" % b"\n,".join(lines))
        if len(entries) == len(lines) and all(type(entry) is dict for entry in entries):
            return entries
    entries = []
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            if type(entry := json.loads(line)) is dict:
                entries.append(entry)
    return entries


def _unquoted(value: object) -> object:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return float(value) if "." in value else int(value)
    return value


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
