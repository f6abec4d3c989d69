"""A CSV report, with a row for each task."""

from __future__ import annotations

import csv
import io
import json
import re

from ..base.text import printable
from ..store.history import History
from .comparison import Baseline
from .tasks import task_json


def csv_report(history: History, tasks: list[int], is_live: bool, baseline: Baseline | None = None) -> bytes:
    described = [task_json(history, task, is_live) for task in tasks]
    for task in described:
        other = baseline.tasks.get(task["id"]) if baseline else None
        task["against"] = {**other.row.metrics, "state": other.row.state} if other else {}
    measured = ["node", "exit_code", "cause", "started", "ended", "wall_seconds", "cpu_seconds", "peak_memory_mb"]
    header, columns = ["id", "stage", "state", "attempts", *measured], []
    for group in ("params", "metrics", "outputs", "against"):
        for key in dict.fromkeys(key for task in described for key in task[group]):
            header.append(f"{group}.{key}" if key in header or group == "against" else key)
            columns.append((group, key))
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(map(_cell, header))
    for task in described:
        last = task["attempts"][-1] if task["attempts"] else {}
        row = [task["id"], task["stage"], task["state"], len(task["attempts"]), *map(last.get, measured)]
        writer.writerow(map(_cell, row + [task[group].get(key) for group, key in columns]))
    return out.getvalue().encode()


def _cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets a ' in front."""
    text = (
        "" if value is None else printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    )
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)
    return "'" + text if text.lstrip()[:1] in ("=", "+", "-", "@") and not is_number else text
