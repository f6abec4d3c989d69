"""What tasks report through OUTLAST_METRICS."""

from __future__ import annotations

import json
import math

from .records import Json

SUMMED = ("rows", "input_tokens", "output_tokens", "model_load_seconds")
MAX_KEYS = 200
MAX_LINE_BYTES = 65536
_LARGEST_NUMBER = 1e300  # so that sums stay finite


def fold(total: Json, entry: Json) -> None:
    for key, value in entry.items():
        if key in SUMMED:
            if is_number(value):
                total[key] = total.get(key, 0) + value
        elif key in total or len(total) < MAX_KEYS:
            total[key] = value


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < _LARGEST_NUMBER


def read(path: str) -> tuple[Json, int]:
    """The metrics in a file, and how many of its lines were not JSON objects."""
    total: Json = {}
    bad_lines = 0
    with open(path, "rb") as file:
        while line := file.readline(MAX_LINE_BYTES):
            try:
                fold(total, json.loads(line, parse_constant=lambda _: None, parse_float=_finite))
            except (ValueError, AttributeError, RecursionError):
                bad_lines += bool(line.strip())
    return total, bad_lines


def _finite(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None
