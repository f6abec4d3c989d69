"""Where a run stands, in one word and one exit code."""

from __future__ import annotations

from typing import NamedTuple

from ...protocol.causes import EndKind
from ...protocol.summary import EXIT_FAILED, EXIT_NOT_FINISHED, EXIT_REFUSED, EXIT_SUCCEEDED, RunStatus
from ..state.records import ACTIVE, FAILED, RUNNING, SKIPPED, STATUS_NAMES, WAITING, StageState
from ..state.run import RunState


class Conclusion(NamedTuple):
    """What `status` says, and exits with."""

    state: RunStatus
    exit_code: int


SUCCESS = Conclusion(RunStatus.SUCCEEDED, EXIT_SUCCEEDED)
FAILURE = Conclusion(RunStatus.FAILED, EXIT_FAILED)
BAD_INPUT = Conclusion(RunStatus.FAILED, EXIT_REFUSED)
REFUSED = Conclusion(RunStatus.STOPPED, EXIT_REFUSED)
NOT_FINISHED = Conclusion(RunStatus.STOPPED, EXIT_NOT_FINISHED)
UNDER_WAY = Conclusion(RunStatus.RUNNING, EXIT_NOT_FINISHED)


def count_statuses(state: RunState, tasks: list[int] | None = None) -> list[int]:
    if tasks is None:
        return [sum(stage.counts[status] for stage in state.stages.values()) for status in range(len(STATUS_NAMES))]
    statuses = bytes(state.status[task] for task in tasks)
    return [statuses.count(status) for status in range(len(STATUS_NAMES))]


def active_tasks(state: RunState) -> list[int] | None:
    """The tasks that the latest `run` was about, or None if that is all of them."""
    if not (state.plan.only or state.plan.retry) or state.withdrew:
        return None
    return [task for stage in state.stages.values() for task in stage.members if state.membership[task] == ACTIVE]


def conclude(state: RunState, tasks: list[int] | None = None) -> Conclusion:
    """For a run that nobody is working on, or for some of its tasks."""
    kind, stages = state.ending.kind if state.ending else None, list(state.stages.values())
    if kind is EndKind.REFUSED:
        return REFUSED
    if any(stage.error and stage.error.bad_input for stage in stages):
        return BAD_INPUT
    counts = count_statuses(state, tasks)
    is_unfinished = bool(counts[WAITING] or counts[RUNNING]) or any(map(_has_work_to_come, stages)) or not stages
    is_unfinished |= bool(state.unpublished)
    if kind is not EndKind.DONE and (is_unfinished or state.plan.held_open):
        return NOT_FINISHED
    if any(stage.error or stage.halted for stage in stages) or _has_forbidden_failure(state, tasks):
        return FAILURE
    if counts[SKIPPED] and not count_statuses(state)[FAILED]:
        return FAILURE
    # As when its results could not be compared with their files.
    is_unfinished |= bool(state.ending and kind is EndKind.STOPPED and state.ending.message)
    return NOT_FINISHED if is_unfinished or state.stale_results(tasks) else SUCCESS


def _has_forbidden_failure(state: RunState, tasks: list[int] | None) -> bool:
    failed = {task for group in state.groups.values() for task in group if state.membership[task]}
    if tasks is not None:
        failed.intersection_update(tasks)
    return not all(map(state.may_fail, failed))


def _has_work_to_come(stage: StageState) -> bool:
    return stage.merge_is_due or (stage.wanted and not (stage.listed or stage.cut_off or stage.error))
