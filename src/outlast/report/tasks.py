"""Tasks and attempts as the JSON that commands print."""

from __future__ import annotations

import time
from datetime import datetime

from ..base.io.records import Json
from ..base.text import last_lines
from ..core.state.records import RUNNING, STATUS_NAMES, SUCCEEDED, WAITING
from ..core.views.summary import is_running
from ..store.attempt_files import load_live_metrics, task_dir
from ..store.attempts import AttemptRecord
from ..store.history import History


def iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")


def state_of(history: History, task: int, is_live: bool) -> str:
    """As users are told it. A task that is assigned, but not really running, shows as waiting."""
    state = history.state.status[task]
    return STATUS_NAMES[WAITING if state == RUNNING and not is_running(history.state, task, is_live) else state]


def accepted(history: History, task: int) -> AttemptRecord | None:
    """The attempt whose result stands, if the task has succeeded."""
    return history.attempts(task)[-1] if history.state.status[task] == SUCCEEDED else None


def log_tail(history: History, attempt: AttemptRecord, lines: int) -> str:
    """From the log of the attempt's own agent; or, if that cannot be read, the lines in the journal."""
    logs = [log for log in history.logs(attempt) if log.folder.name == attempt.agent]
    return "\n".join(last_lines(logs[0].tail(), lines) or attempt.tail)


def attempt_json(attempt: AttemptRecord) -> Json:
    return {
        "number": attempt.number,
        "node": attempt.node,
        "exit_code": attempt.exit_code,
        "cause": attempt.cause and attempt.cause.value,
        "started": iso(attempt.started),
        "ended": iso(attempt.ended),
        "wall_seconds": attempt.wall,
        "cpu_seconds": attempt.cpu,
        "peak_memory_mb": attempt.peak_mb,
    }


def task_json(history: History, task: int, is_live: bool) -> Json:
    run_state, success = history.state, accepted(history, task)
    return {
        "id": run_state.ids[task],
        "stage": run_state.stage_of[task].spec.name,
        "params": run_state.params(task),
        "state": state_of(history, task, is_live),
        "cancelled": run_state.is_cancelled(task),
        "attempts": [attempt_json(attempt) for attempt in history.attempts(task)],
        "metrics": run_state.findings_of(task).metrics if run_state.has_result(task) else {},
        "dir": task_dir(history.folder, run_state, task),
        "outputs": named_outputs(history, success),
    }


def times_left(history: History, is_live: bool) -> dict[int, int]:
    """Seconds, for the running tasks that have reported their `total_steps`."""
    state, now = history.state, time.time()
    reports = load_live_metrics(history.folder).values() if is_live and state.assigned else ()
    return {
        each.task: max(0, round(each.at + each.seconds_left - now))
        for each in reports
        if each.seconds_left is not None and each.task in state.assigned and state.attempts[each.task] == each.attempt
    }


def named_outputs(history: History, success: AttemptRecord | None) -> dict[str, list[str]]:
    if success is None:
        return {}
    output = success.found.output
    return success.found.kept | ({"output": [history.folder.output(output)]} if output else {})
