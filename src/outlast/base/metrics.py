"""What tasks report through OUTLAST_METRICS."""

from __future__ import annotations

import json
import math
import re

from .records import Json

SUMMED = ("rows", "input_tokens", "output_tokens", "model_load_seconds")
ROW_COUNTS = ("rows_written", "rows_filtered", "rows_dropped_by_error")
MAX_KEYS = 200
MAX_LINE_BYTES = 65536
_LARGEST_NUMBER = 1e300  # so that sums stay finite
_NUMBER = re.compile(r" *[0-9]{1,18}(\.[0-9]+)? *")  # as a shell script quotes it
_NOT_FINITE = object()  # which is stored as null, since JSON has no such numbers


def fold(total: Json, entry: Json) -> None:
    for key, value in entry.items():
        if key in SUMMED:
            if is_number(value):
                total[key] = total.get(key, 0) + value
        elif key in total or len(total) < MAX_KEYS:
            total[key] = value


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < _LARGEST_NUMBER


class MetricsReader:
    """Folds the lines of a file that may still be growing."""

    def __init__(self, path: str) -> None:
        self._path, self._offset = path, 0
        self.total: Json = {}
        self.bad_lines = 0  # that were not JSON objects
        self.odd = ""  # a key whose value had to be a number, and was not

    def read(self, to_the_end: bool = False) -> None:
        """Otherwise a last line that has no end yet is left for later."""
        with open(self._path, "rb") as file:
            if to_the_end:  # a task may have written the file anew
                self.total, self.bad_lines, self._offset = {}, 0, 0
            file.seek(self._offset)
            while (line := file.readline(MAX_LINE_BYTES)) and (to_the_end or line.endswith(b"\n")):
                self._offset += len(line)
                try:
                    self._take(json.loads(line, parse_constant=lambda _: _NOT_FINITE, parse_float=_finite))
                except (ValueError, AttributeError, RecursionError):
                    self.bad_lines += bool(line.strip())

    def _take(self, entry: Json) -> None:
        for key, value in entry.items():
            if key in SUMMED + ROW_COUNTS and isinstance(value, str) and _NUMBER.fullmatch(value):
                entry[key] = float(value) if "." in value else int(value)
            if value is _NOT_FINITE or (key in SUMMED and value is not None and not is_number(entry[key])):
                self.odd = self.odd or key
        fold(self.total, json.loads(json.dumps(entry, default=lambda _: None)))


def _finite(text: str) -> object:
    return float(text) if math.isfinite(float(text)) else _NOT_FINITE
