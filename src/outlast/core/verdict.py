"""Where a run stands, in one word and one exit code."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .ledger import Ledger
from .state import ACTIVE, FAILED, RUNNING, SKIPPED, STATE_NAMES, WAITING, StageState


class Verdict(NamedTuple):
    state: str
    exit_code: int


SUCCESS, FAILURE, NOT_FINISHED = Verdict("succeeded", 0), Verdict("failed", 1), Verdict("stopped", 3)
UNDER_WAY, REFUSED, BAD_INPUT = Verdict("running", 3), Verdict("stopped", 2), Verdict("failed", 2)


def counts_by_name(counts: Iterable[int]) -> dict[str, int]:
    named = dict(zip(STATE_NAMES, counts, strict=True))
    return {"total": sum(named.values()), **named}


def count_states(ledger: Ledger, tasks: list[int] | None = None) -> list[int]:
    if tasks is None:
        return [sum(stage.counts[state] for stage in ledger.stages.values()) for state in range(len(STATE_NAMES))]
    states = bytes(ledger.state[task] for task in tasks)
    return [states.count(state) for state in range(len(STATE_NAMES))]


def active_tasks(ledger: Ledger) -> list[int] | None:
    """The tasks that the latest `run` was about, or None if that is all of them."""
    if not (ledger.plan.only or ledger.plan.retry) or ledger.withdrew:
        return None
    return [task for stage in ledger.stages.values() for task in stage.members if ledger.membership[task] == ACTIVE]


def judge(ledger: Ledger, tasks: list[int] | None = None) -> Verdict:
    """The verdict on a run that nobody is working on, or on some of its tasks."""
    reason = ledger.ending["reason"] if ledger.ending else "interrupted"
    if reason == "refused":
        return REFUSED
    stages = list(ledger.stages.values())
    errors = [stage.error for stage in stages if stage.error]
    if any(error["bad_input"] for error in errors):
        return BAD_INPUT
    counts = count_states(ledger, tasks)
    is_unfinished = bool(counts[WAITING] or counts[RUNNING]) or any(map(_has_work_to_come, stages)) or not stages
    if ledger.plan.held_open and reason != "done":
        is_unfinished = True
    if is_unfinished and reason != "done":
        return NOT_FINISHED
    failed = {task for group in ledger.groups.values() for task in group if ledger.membership[task]}
    failed = failed if tasks is None else failed.intersection(tasks)
    if errors or any(stage.halted for stage in stages) or not all(ledger.setting(t, "allow_failure") for t in failed):
        return FAILURE
    if counts[SKIPPED] and not count_states(ledger)[FAILED]:
        return FAILURE
    return NOT_FINISHED if is_unfinished else SUCCESS


def _has_work_to_come(stage: StageState) -> bool:
    return stage.merge_is_due or (stage.wanted and not (stage.listed or stage.cut_off or stage.error))
