"""Reporting metrics from inside a task."""

from __future__ import annotations

import json
import os
from contextvars import ContextVar
from typing import Any

# Where several calls run in one process, each gathers its own lines here.
gathered: ContextVar[list[bytes] | None] = ContextVar("gathered", default=None)


def record(**metrics: object) -> None:
    """Report metrics of this task. Outside a task it does nothing.

    `rows`, `input_tokens`, `output_tokens` and `model_load_seconds` are summed over calls. For others the last wins.
    """
    if (lines := gathered.get()) is not None:
        lines.append(_line(metrics))
    elif path := os.environ.get("OUTLAST_METRICS"):
        record_in(path, metrics)


def record_in(path: str, metrics: dict[str, object]) -> None:
    with open(path, "ab", buffering=0) as file:
        file.write(_line(metrics))


def _line(metrics: dict[str, object]) -> bytes:
    return json.dumps(metrics, default=plain).encode() + b"\n"


def plain(value: Any) -> object:
    """For JSON: NumPy's and PyTorch's values as numbers or lists, and anything else as text.

    An array of one number, as a loss often is, is that number.
    """
    if not hasattr(value, "tolist"):
        return float(value) if hasattr(value, "__float__") else str(value)
    inner = whole = value.tolist()
    while isinstance(inner, list) and len(inner) == 1:
        inner = inner[0]
    return inner if isinstance(inner, (int, float)) else whole
