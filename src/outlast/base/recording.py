"""Reporting metrics from inside a task."""

from __future__ import annotations

import json
import os
from typing import Any


def record(**metrics: object) -> None:
    """Report metrics of this task. Outside a task it does nothing.

    `rows`, `input_tokens`, `output_tokens` and `model_load_seconds` are summed over calls. For others the last wins.
    """
    line = json.dumps(metrics, default=plain).encode() + b"\n"
    if path := os.environ.get("OUTLAST_METRICS"):
        with open(path, "ab", buffering=0) as file:
            file.write(line)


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
