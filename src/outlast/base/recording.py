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
    """For JSON: NumPy's and PyTorch's values as numbers or lists, and anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
