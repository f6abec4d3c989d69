"""A batch of a `map`'s rows as bytes that can be saved, and joined end to end."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping
from typing import Any

from ..base.recording import plain

JSON_LINES, LINES, TABLE = "jsonl", "text", "table"  # a table's columns are known only once all of its rows are


def _as_json(value: Any) -> object:
    if hasattr(value, "tolist") or hasattr(value, "isoformat") or type(value).__name__ in ("Decimal", "UUID"):
        return value.isoformat() if hasattr(value, "isoformat") else plain(value)
    raise TypeError(f"a row holds {type(value).__name__}, which JSON cannot. Convert it, or merge into Parquet")


_to_json = json.JSONEncoder(ensure_ascii=False, default=_as_json).encode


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
    return {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
