"""Which of a task's earlier attempts its latest one carries on from. Their curves and time are part of its own."""

from __future__ import annotations

from collections.abc import Callable

from ..base.metrics import is_number
from ..core.state.measurements import goes_on_from
from ..protocol.body import Map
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
    if len(attempts) <= 1 or isinstance(state.spec(task).body, Map) or not state.has_task_dir(task):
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
    if (success := accepted(history, task)) is None:
        return None
    return round(sum(attempt.wall or 0 for attempt in carried_on(history, task)) + seconds_resumed(success), 4)


def seconds_resumed(attempt: AttemptRecord) -> float:
    """In which earlier attempts of a `map` made the rows that it found saved."""
    seconds = attempt.found.metrics.get("seconds_resumed", 0)
    return float(seconds) if is_number(seconds) else 0


def _follows(later: Findings, chain: list[AttemptRecord], has_checkpoint: bool) -> bool:
    last = chain[-1]
    if last.succeeded or later.is_afresh or last.found.left_nothing:
        return False
    if has_checkpoint and last.is_to_resume:
        return True
    return goes_on_from(later, next((each.found.first_steps for each in chain if each.found.first_steps), {}))
