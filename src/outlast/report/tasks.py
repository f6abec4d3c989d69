"""Tasks and attempts as the JSON that commands print."""

from __future__ import annotations

from datetime import datetime

from ..base.records import Json
from ..coordinator.dispatch import task_dir
from ..core.state import RUNNING, STATE_NAMES, SUCCEEDED, WAITING
from ..core.summary import is_running
from ..store.history import Attempt, History


def iso(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")


def state_of(history: History, task: int, is_live: bool) -> str:
    state = history.ledger.state[task]
    return STATE_NAMES[WAITING if state == RUNNING and not is_running(history.ledger, task, is_live) else state]


def accepted(history: History, task: int) -> Attempt | None:
    return history.attempts(task)[-1] if history.ledger.state[task] == SUCCEEDED else None


def attempt_json(attempt: Attempt) -> Json:
    return {
        "number": attempt.number,
        "node": attempt.node,
        "exit_code": attempt.exit_code,
        "cause": attempt.cause,
        "started": iso(attempt.started),
        "ended": iso(attempt.ended),
        "wall_seconds": attempt.wall,
        "cpu_seconds": attempt.cpu,
        "peak_memory_mb": attempt.peak_mb,
    }


def task_json(history: History, task: int, is_live: bool) -> Json:
    ledger, success = history.ledger, accepted(history, task)
    return {
        "id": ledger.ids[task],
        "stage": ledger.stage_of[task].spec.name,
        "params": ledger.params(task),
        "state": state_of(history, task, is_live),
        "attempts": [attempt_json(attempt) for attempt in history.attempts(task)],
        "metrics": success.more.get("metrics", {}) if success else {},
        "dir": task_dir(history.folder, ledger, task),
        "outputs": named_outputs(history, success),
    }


def named_outputs(history: History, success: Attempt | None) -> dict[str, list[str]]:
    more = success.more if success else {}
    return dict(more.get("kept", {})) | (
        {"output": [history.folder.output(more["output"])]} if "output" in more else {}
    )
