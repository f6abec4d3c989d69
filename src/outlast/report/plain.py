"""A run's summary as lines of text."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence

from ..base.taskid import pair
from ..base.text import duration, megabytes, number, plural, shorten, some_of
from ..protocol.causes import EndKind
from ..protocol.summary import (
    EXIT_REFUSED,
    EXIT_SUCCEEDED,
    Counts,
    FailureGroup,
    Leader,
    RowProgress,
    RunStatus,
    StageSummary,
    Summary,
    TaskGpus,
)

_WIDEST_COLUMN = 70
_SHOWN_STAGES = 40
_SHOWN_GPU_TASKS = 8
_TAIL_LINES = 6
_WHOLE_FROM = 10


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counts_text(counts: Counts) -> str:
    others = {"running": counts.running, "waiting": counts.waiting - counts.cancelled, "cancelled": counts.cancelled}
    others |= {"pruned": counts.pruned, "failed": counts.failed, "skipped": counts.skipped}
    others |= {"more never chosen": counts.unselected}
    rest = "".join(f", {count:,} {state}" for state, count in others.items() if count)
    stale = f" ({counts.stale:,} stale)" if counts.stale else ""
    return f"{counts.succeeded:,} of {counts.total:,} succeeded{stale}{rest}"


def _stage_text(stage: StageSummary) -> str:
    has_tasks = stage.counts.total or stage.counts.unselected
    return ", ".join(filter(None, [counts_text(stage.counts) if has_tasks else "", stage.remark]))


def _rows_text(rows: RowProgress) -> str:
    text = f"{rows.done:,} of {rows.total:,} rows" if rows.total else plural(rows.done, "row")
    if rows.per_second:
        rate = f"{rows.per_second:,.0f}" if rows.per_second >= _WHOLE_FROM else f"{rows.per_second:.2g}"
        text += f", {rate} a second"
    return text + (f", about {duration(max(1, rows.seconds_left))} left" if rows.seconds_left else "")


def headline(summary: Summary) -> str:
    name, site, state = summary.name or "The run", summary.site, summary.state
    took = duration(max(0, (summary.ended or time.time()) - summary.began))
    if not summary.session:
        return f"{name} is starting." if summary.is_live else f"{name} stopped before it began."
    if summary.is_live:
        nodes = f" ({plural(summary.nodes, 'node')})" if site != "local" else ""
        head = f"{name} is {'ending' if summary.reason else 'running'} on {site}{nodes}, for {took} so far"
    else:
        verb = "was cancelled" if summary.reason is EndKind.CANCELLED and state is RunStatus.STOPPED else state
        head = f"{name} {verb} on {site}" + (f" after {took}" if summary.ended else "")
    return f"{head}: {counts_text(summary.counts)}."


def status_lines(summary: Summary, dir_flag: str, with_notes: bool = True, in_why: bool = False) -> list[str]:
    stages = [[stage.name, _stage_text(stage)] for stage in summary.stages]
    lines = [headline(summary)]
    if len(stages) > 1 or any(stage.remark for stage in summary.stages):
        lines += table(stages[:_SHOWN_STAGES], "  ")
        lines += [f"  and {len(stages) - _SHOWN_STAGES:,} more stages"] if stages[_SHOWN_STAGES:] else []
    lines += gpu_table(summary) + situation(summary) + best_lines(summary)
    lines += [f"{text}."] if (text := time_left(summary)) else []
    lines += summary.notes if with_notes else []
    for group in summary.failures:
        lines += ["", *_failure_lines(group, dir_flag)]
    if summary.more_failures:
        lines += ["", f"{summary.more_failures:,} more failed in other ways: outlast status --tasks{dir_flag}"]
    for problem in summary.problems:
        lines += ["", problem]
    if step := next_step(summary, dir_flag, in_why):
        lines += ["", f"Next: {step}"]
    return lines


def seconds_left(summary: Summary) -> int | None:
    return max(0, round(summary.ends_at - time.time())) if summary.is_live and summary.ends_at else None


def time_left(summary: Summary) -> str:
    """By the `total_steps` of the running tasks, which says nothing of the stages that wait for them."""
    if (seconds := seconds_left(summary)) is None:
        return ""
    later = [stage.name for stage in summary.stages if stage.counts.waiting and not stage.counts.running]
    return f"About {duration(max(1, seconds))} left" + (f", and then {some_of(later)}" if later else "")


def leader_name(task: Leader) -> str:
    values = " ".join(pair(key, value) for key, value in task.values.items())
    return shorten(task.id, 60) + (f" ({shorten(values, 200)})" if values else "")


def best_lines(summary: Summary) -> list[str]:
    lines = []
    for task in (task for leaders in summary.best for task in leaders.tasks):
        figures = " at ".join(f"{key} {number(value)}" for key, value in task.metrics.items())
        lines.append(f"Best: {leader_name(task)}, with {figures}.")
    return lines


def situation(summary: Summary) -> list[str]:
    lines = [f"Waiting for {reason}." for reason in summary.waiting_for]
    if summary.budget and not summary.is_out_of_budget:
        lines.append(f"Spent: {' and '.join(summary.budget)}.")
    if summary.is_live:
        lines += [
            f"{each.name}: {_rows_text(each.rows)}." for each in summary.stages if each.rows and each.counts.running
        ]
        lines += [f"{node} is paused while it is compared with others: {why}." for node, why in summary.paused.items()]
        lines += _idle_gpus([each for each in summary.gpus if each.idle_gpus])
    return lines


def gpu_table(summary: Summary) -> list[str]:
    gpus = summary.gpus if summary.is_live else []
    rows = [
        [
            shorten(each.id, 60),
            each.node,
            "GPU use unknown" if each.gpu_util_pct is None else f"GPU {each.gpu_util_pct}%",
            "" if each.gpu_memory_mb is None else megabytes(each.gpu_memory_mb),
        ]
        for each in gpus[:_SHOWN_GPU_TASKS]
    ]
    return table(rows, "  ") + ([f"  and {len(gpus) - len(rows):,} more, in --json"] if gpus[len(rows) :] else [])


def _idle_gpus(idle: list[TaskGpus]) -> list[str]:
    if not idle:
        return []
    first, others = idle[0], len({each.id for each in idle}) - 1
    which = f"{first.idle_gpus} of its {first.gpus:g} GPUs" if first.gpus > 1 else "its GPU"
    text = f"{shorten(first.id, 60)} has left {which} on {first.node} idle for {duration(first.idle_seconds)}"
    return [text + (f", and {plural(others, 'more task')} too." if others else ".")]


def _failure_lines(group: FailureGroup, dir_flag: str) -> list[str]:
    first, count = group.tasks[0], group.count
    others = f" and {count - len(group.tasks):,} more" if count > len(group.tasks) else ""
    remarks = (" with the same error" if count > 1 else "") + (" (allowed)" if group.allowed else "")
    head = f"{plural(count, 'task')} failed{remarks}"
    return [
        f"{head}: {some_of([shorten(task, 100) for task in group.tasks])}{others}",
        f"  {group.cause} on {group.node}: {group.why}",
        *(f"  | {line}" for line in (group.tail or [])[-_TAIL_LINES:]),
        f"  outlast logs {shlex.quote(first)}{dir_flag}",
    ]


def next_step(summary: Summary, dir_flag: str, in_why: bool) -> str | None:
    if summary.is_live or summary.exit_code in (EXIT_SUCCEEDED, EXIT_REFUSED) or not summary.session:
        return None
    if (
        summary.counts.stale
        and summary.counts.succeeded + summary.counts.pruned == summary.counts.total
        and not summary.request.get("holder")
    ):
        return f"`outlast retry{dir_flag}` or the same `outlast run` replaces what is stale; `--stale keep` accepts it."
    if summary.request.get("holder"):
        return "run the program again to resume."
    if summary.is_out_of_budget or (summary.state is RunStatus.FAILED and not summary.counts.failed):
        return None  # its problems say what to do
    if summary.state is RunStatus.FAILED and in_why:
        return f"`outlast why TASK{dir_flag}` tells one task's story; `outlast retry{dir_flag}` runs what failed."
    if summary.state is RunStatus.FAILED:
        return f"`outlast why{dir_flag}` explains; once fixed, `outlast retry{dir_flag}` runs what failed."
    return f"`outlast retry{dir_flag}`, or the same `outlast run` again, resumes it."
