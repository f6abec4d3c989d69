"""A run's summary as lines of text."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence

from ..base.records import Json
from ..base.text import duration, plural, shorten, some_of

_ORDER = ("succeeded", "running", "waiting", "failed", "skipped")
_SHOWN_STAGES = 40
_TAIL_LINES = 6


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 70) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counts_text(counts: Json) -> str:
    rest = "".join(f", {counts[state]:,} {state}" for state in _ORDER[1:] if counts[state])
    return f"{counts['succeeded']:,} of {counts['total']:,} succeeded{rest}"


def headline(summary: Json) -> str:
    name, site, state = summary["name"] or "The run", summary["site"], summary["state"]
    took = duration(max(0, (summary["ended"] or time.time()) - summary["began"]))
    if not summary["session"]:
        return f"{name} is starting." if state == "running" else f"{name} stopped before it began."
    if state == "running":
        nodes = f" ({plural(summary['nodes'], 'node')})" if site != "local" else ""
        head = f"{name} is {'ending' if summary['reason'] else 'running'} on {site}{nodes}, for {took} so far"
    else:
        verb = "was cancelled" if summary["reason"] == "cancelled" and state == "stopped" else state
        head = f"{name} {verb} on {site}" + (f" after {took}" if summary["ended"] else "")
    return f"{head}: {counts_text(summary['counts'])}."


def status_lines(summary: Json, dir_flag: str, with_notes: bool = True) -> list[str]:
    stages = [
        [
            stage["name"],
            ", ".join(filter(None, [stage["counts"]["total"] and counts_text(stage["counts"]), stage["remark"]])),
        ]
        for stage in summary["stages"]
    ]
    lines = [headline(summary)]
    if len(stages) > 1 or any(stage["remark"] for stage in summary["stages"]):
        lines += table(stages[:_SHOWN_STAGES], "  ")
        lines += [f"  and {len(stages) - _SHOWN_STAGES:,} more stages"] if stages[_SHOWN_STAGES:] else []
    lines += situation(summary)
    lines += summary["notes"] if with_notes else []
    for group in summary["failures"]:
        lines += ["", *_failure_lines(group, dir_flag)]
    if summary["more_failures"]:
        lines += ["", f"{summary['more_failures']:,} more failed in other ways: outlast status --tasks{dir_flag}"]
    for problem in summary["problems"]:
        lines += ["", problem]
    if step := next_step(summary, dir_flag):
        lines += ["", f"Next: {step}"]
    return lines


def situation(summary: Json) -> list[str]:
    lines = [f"Waiting for {reason}." for reason in summary["waiting_for"]]
    if summary["state"] == "running":
        lines += [
            f"{node} is paused while its failures are tried elsewhere: {why}."
            for node, why in summary["paused"].items()
        ]
    return lines


def _failure_lines(group: Json, dir_flag: str) -> list[str]:
    first, count = group["tasks"][0], group["count"]
    others = f" and {count - len(group['tasks']):,} more" if count > len(group["tasks"]) else ""
    head = f"{plural(count, 'task')} failed{' alike' if count > 1 else ''}{' (allowed)' if group['allowed'] else ''}"
    return [
        f"{head}: {some_of([shorten(task, 100) for task in group['tasks']])}{others}",
        f"  {group['cause']} on {group['node']}: {group['why']}",
        *(f"  | {line}" for line in (group["tail"] or [])[-_TAIL_LINES:]),
        f"  outlast logs {shlex.quote(first)}{dir_flag}",
    ]


def next_step(summary: Json, dir_flag: str) -> str | None:
    if summary["state"] == "running" or summary["exit_code"] in (0, 2) or not summary["session"]:
        return None
    if summary["request"].get("holder"):
        return "run the program again to resume."
    if summary["state"] == "failed" and not summary["counts"]["failed"]:
        return None  # its problems say what to do
    if summary["state"] == "failed":
        return f"`outlast why{dir_flag}` explains; once mended, `outlast retry{dir_flag}` runs what failed."
    return f"`outlast retry{dir_flag}`, or the same `outlast run` again, resumes it."
