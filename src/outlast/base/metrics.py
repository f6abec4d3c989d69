"""What tasks report through OUTLAST_METRICS."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
from typing import TypedDict

from .io.records import Json

CUT_OFF = "answers_cut_off"
SUMMED = ("rows", "input_tokens", "output_tokens", "model_load_seconds", CUT_OFF)
ROW_COUNTS = ("rows_written", "rows_filtered", "rows_dropped_by_error")
RESUMED = ("rows_resumed", "seconds_resumed")  # what earlier attempts of a `map` had saved
STEPS = ("step", "epoch")  # the first of these on a line says where on a curve its values are
MAX_KEYS, MOST_CURVES, MOST_POINTS = 200, 16, 64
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


class Curve(TypedDict):
    """The history of one metric. Its extremes are exact, and its points are a sample."""

    low: float
    high: float
    points: list[list[float]]  # step and value


class _Series:
    """Keeps every value, then every second, then every fourth, so that no more than `MOST_POINTS` are held."""

    def __init__(self, has_points: bool) -> None:
        self.count, self._stride, self._has_points = 0, 1, has_points
        self._low, self._high = math.inf, -math.inf
        self._points: list[list[float]] = []
        self._last: list[float] = []

    def add(self, key: str, entries: list[Json], values: list[float]) -> None:
        self._low, self._high = min(self._low, *values), max(self._high, *values)
        before, self.count = self.count, self.count + len(values)
        if not self._has_points:
            return
        while self.count > MOST_POINTS * self._stride:
            self._stride, self._points = self._stride * 2, self._points[::2]
        places = range(-before % self._stride, len(values), self._stride)
        self._points += (_point(entries[place], key, before + place) for place in places)
        self._last = _point(entries[-1], key, self.count - 1)

    def curve(self, with_points: bool) -> Curve:
        points = self._points + [self._last] * (self._points[-1:] != [self._last]) if self._points else []
        return Curve(low=self._low, high=self._high, points=points if with_points else [])


def _point(entry: Json, key: str, place: int) -> list[float]:
    step = next((entry[name] for name in STEPS if is_number(entry.get(name))), place + 1)
    return [step, float(f"{entry[key]:.5g}")]


class MetricsReader:
    """Folds the lines of a file that may still be growing, a slice at a time."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._start_over()

    def _start_over(self) -> None:
        self.offset, self._first_bytes, self._last_bytes = 0, b"", b""
        self._series: dict[str, _Series] = {}
        self._is_in_a_long_line = False
        self.total: Json = {}
        self.first_steps: dict[str, float] = {}
        self.bad_lines = 0  # that were not JSON objects
        self.odd = ""  # a key whose value had to be a number, and was not

    def curves(self, with_points: bool = True) -> dict[str, Curve]:
        """Of the metrics whose last value does not say it all."""
        series = self._series.items()
        return {key: each.curve(with_points) for key, each in series if each.count > 1 or self.total[key] is None}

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
        for key in dict.fromkeys(itertools.chain.from_iterable(entries)):
            if key in SUMMED or key in self.total or len(self.total) < MAX_KEYS:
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
        if numbers and key not in ROW_COUNTS + STEPS:
            series = self._series.get(key) or self._series.setdefault(key, _Series(len(self._series) < MOST_CURVES))
            series.add(key, list(itertools.compress(entries, is_usable)), numbers)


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
