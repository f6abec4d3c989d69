"""Results as a table for the terminal."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence

from ..base.metrics import is_number
from ..base.text import number, shorten
from ..protocol.provenance import are_mixed
from .plain import table
from .results import Query, Result

MOST_METRICS, WIDEST_CELL = 12, 60


def results_lines(rows: list[Result], query: Query, others: Sequence[Result | None] = ()) -> list[str]:
    """`others` are the rows of another run, one for each. Where one differs, its value is shown too."""
    pairs = list(itertools.zip_longest(rows, others))

    def compared(text_of: Callable[[Result], str | None]) -> list[object]:
        return [_with_the_other(text_of(row), (text_of(other) or "-") if other else None) for row, other in pairs]

    params = list(dict.fromkeys(key for row in rows for key in row.params))
    known = dict.fromkeys(key for row in rows for key in row.metrics)
    metrics = sorted(known, key=lambda key: key != query.metric)[:MOST_METRICS]
    columns: list[tuple[str, list[object]]] = []
    if len({row.stage for row in rows}) > 1 or not params:
        columns.append(("stage", [row.stage for row in rows]))
    columns += [(key, [_text(row.params.get(key)) for row in rows]) for key in params]
    columns.append(("state", compared(_state)))
    if query.mean_over:
        columns.append(("count", [row.count for row in rows]))
    if query.peak:
        columns.append((f"peak {query.metric}", compared(lambda row: _text(row.peak))))
    for key in metrics:
        name = f"last {key}" if query.peak and key == query.metric else key
        columns.append((_text(name) or "", compared(functools.partial(_cell, key=key))))
    if _has_mixed_code(rows):
        columns.append(("code", [row.code for row in rows]))
    lines = table(list(zip(*([name, *cells] for name, cells in columns), strict=True)))
    hidden = len(known) - len(metrics)
    return lines + ([f"--json has {hidden:,} more metrics."] if hidden else [])


def _with_the_other(own: str | None, other: str | None) -> str | None:
    return own if other is None or other == (own or "-") else f"{own or '-'} (was {other})"


def _state(row: Result) -> str:
    if not row.stale:
        return row.state
    return f"{row.state} ({'stale, kept' if row.is_kept else 'stale'})"


def _has_mixed_code(rows: list[Result]) -> bool:
    versions: dict[str, set[str]] = {}
    for row in rows:
        versions.setdefault(row.stage, set()).update(row.code.split(", ") if row.code else ())
    return any(map(are_mixed, versions.values()))


def _cell(row: Result, key: str) -> str | None:
    spread = row.std.get(key)
    return f"{_text(row.metrics[key])} \u00b1 {spread:.2g}" if spread else _text(row.metrics.get(key))


def _text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, int | float) and is_number(value):
        return number(value)
    return shorten(" ".join(value.split()) if isinstance(value, str) else json.dumps(value), WIDEST_CELL)
