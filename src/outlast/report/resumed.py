"""Which of a task's earlier attempts its latest one carries on from. Their curves and time are part of its own."""

from __future__ import annotations

from collections.abc import Callable

from ..base.metrics import STEPS, is_number
from ..protocol.outcomes import Findings
from ..store.attempts import AttemptRecord
from ..store.history import History
from .tasks import accepted


def carried_on(
    history: History, task: int, found_by: Callable[[AttemptRecord], Findings] = lambda attempt: attempt.found
) -> list[AttemptRecord]:
    """In order, ending with the latest. Nothing tells us whether a script reads its folder, so its metrics decide.

    An attempt counts if it reported some and left files, unless the next one counts its steps from the start again.
    """
    state, attempts = history.state, history.attempts(task)
    if len(attempts) <= 1 or state.spec(task).map or not state.has_task_dir(task):
        return attempts[-1:]  # a `map` reports what it has resumed by itself
    chain: list[AttemptRecord] = []
    for attempt in (each for each in attempts if each.generation == attempts[-1].generation):
        if chain and not _follows(found_by(attempt), chain, bool(state.spec(task).checkpoint)):
            chain = []
        chain.append(attempt)
    reporters = (place for place, each in enumerate(chain) if each.found.metrics or each.is_to_resume)
    return chain[next(reporters, len(chain) - 1) :]


def total_seconds(history: History, task: int) -> float | None:
    """Of a success, with the attempts that it carried on from."""
    if accepted(history, task) is None:
        return None
    return round(sum(attempt.wall or 0 for attempt in carried_on(history, task)), 4)


def _follows(later: Findings, chain: list[AttemptRecord], has_checkpoint: bool) -> bool:
    last = chain[-1]
    if last.succeeded or later.is_afresh or last.found.left_nothing:
        return False
    if has_checkpoint and last.is_to_resume:
        return True
    began, begins = next(filter(is_number, (_first_step(each.found) for each in chain)), None), _first_step(later)
    return began is None or begins is None or begins > began


def _first_step(found: Findings) -> float | None:
    """None unless it reported steps."""
    last = next((found.metrics[name] for name in STEPS if is_number(found.metrics.get(name))), None)
    if last is None:
        return None
    return float(min([last, *(curve["points"][0][0] for curve in found.curves.values() if curve["points"])]))
