"""Rows from and to JSON Lines. Numbers keep their value, and what is written is always valid JSON."""

from __future__ import annotations

import decimal
import json
import math
from typing import Any

from ...formats.text.rows import from_json

_DIGITS_OF_A_FLOAT = 15  # that every float keeps


class LongFloat(float):
    """What the function is given for a number that no float holds, such as 1e400. Left alone, it keeps its `text`."""

    text: str


class JsonNumber:
    """A `LongFloat` that the function has returned. It is no float, or Python's encoder would write it as one."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _parse_float(text: str) -> float:
    number = float(text)
    if (len(text) <= _DIGITS_OF_A_FLOAT and "e" not in text and "E" not in text) or repr(number) == text:
        return number
    if math.isfinite(number) and decimal.Decimal(repr(number)) == decimal.Decimal(text):
        return number
    long = LongFloat(number)
    long.text = text
    return long


_DECODER = json.JSONDecoder(parse_float=_parse_float)


def decode(rows: list[Any]) -> list[Any]:
    """Lines of JSON are read where they are used, which spares pickling their values. Other rows stay as they are."""
    return [from_json(row, _DECODER) for row in rows] if isinstance(rows[0], bytes) else rows


def _as_json(value: Any) -> object:
    if isinstance(value, JsonNumber):
        raise ValueError("it must be written as it was typed")
    if hasattr(value, "dtype"):  # NumPy would give times in nanoseconds as integers
        return (value.astype(str) if value.dtype.kind == "M" else value).tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ == "ArrowValue":  # a time, spelt as `isoformat` would
        return str(value).replace(" ", "T", 1)
    if type(value).__name__ in ("Decimal", "UUID"):
        return str(value)
    raise TypeError(f"a row holds {type(value).__name__}, which JSON cannot. Convert it, or merge into Parquet")


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False, default=_as_json).encode


def to_json(value: Any, is_lenient: bool = False) -> str:
    """NaN and the infinities, which JSON lacks, become null. If it `is_lenient`, what else it lacks becomes text."""
    try:
        return _encode(value)
    except (ValueError, TypeError):
        return _part_by_part(value, is_lenient)


def _part_by_part(value: Any, is_lenient: bool) -> str:
    if isinstance(value, dict):
        keys = (_encode(key if isinstance(key, str) else json.dumps(key)) for key in value)
        return "{" + ", ".join(f"{key}: {to_json(each, is_lenient)}" for key, each in zip(keys, value.values())) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(to_json(each, is_lenient) for each in value) + "]"
    if isinstance(value, float):
        return "null"
    if isinstance(value, (JsonNumber, int)):
        return str(value)
    return _encode(repr(value)) if is_lenient else to_json(_as_json(value))
