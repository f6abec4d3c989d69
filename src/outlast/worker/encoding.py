"""A batch of a `map`'s rows as bytes that can be saved, and joined end to end."""

from __future__ import annotations

import datetime
import decimal
import enum
import json
import os
import pickle
from collections.abc import Mapping
from typing import Any

from ..base.recording import plain
from ..formats.rows import from_json

JSON_LINES, LINES, TABLE = "jsonl", "text", "table"  # a table's columns are known only once all of its rows are
_PLAIN = (str, int, float, bool, bytes, type(None))
_KNOWN_TO_ARROW = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def _as_json(value: Any) -> object:
    if hasattr(value, "isoformat") or isinstance(value, enum.Enum):
        return value.value if isinstance(value, enum.Enum) else value.isoformat()
    if hasattr(value, "tolist") or isinstance(value, os.PathLike) or type(value).__name__ in ("Decimal", "UUID"):
        return plain(value)
    raise TypeError(f"a row holds {type(value).__name__}, which JSON cannot. Convert it, or merge into Parquet")


_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_as_json).encode


def decode(rows: list[Any]) -> list[Any]:
    """Lines of JSON are read where they are used, which spares pickling their values."""
    return list(map(from_json, rows)) if isinstance(rows[0], bytes) else rows


def encode(rows: list[Any], kind: str) -> tuple[bytes, int]:
    """With the number of rows that this writes."""
    if kind == TABLE:
        return pickle.dumps(list(map(_columns, rows))), len(rows)
    if kind == LINES:
        lines = (row.removesuffix("\n") if isinstance(row, str) else _to_json(row) for row in rows)
        payload = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
        return payload, payload.count(b"\n")
    text = "\n".join([*map(_to_json, rows), ""])
    return text.encode(errors="backslashreplace"), len(rows)  # which is how JSON spells half of a surrogate pair


def _columns(row: Any) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise TypeError(f"the function returned a row that is {type(row).__name__}, and a table's rows must be dicts")
    return {str(name): _as_plain(value) for name, value in row.items()}


def _as_plain(value: Any) -> object:
    """The process that writes the table cannot import the user's types."""
    if type(value) in _PLAIN or isinstance(value, _KNOWN_TO_ARROW):
        return value
    if isinstance(value, enum.Enum) or hasattr(value, "tolist"):
        return _as_plain(value.value if isinstance(value, enum.Enum) else value.tolist())
    if isinstance(value, Mapping):
        return {_as_plain(key): _as_plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_plain, value))
    if isinstance(value, (str, os.PathLike)) or type(value).__name__ == "UUID":
        return str(value)
    raise TypeError(f"a row holds {type(value).__name__}, which a table cannot. Convert it")
