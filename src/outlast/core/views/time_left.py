"""When a run will end, as far as its running tasks have said how many steps they have."""

from __future__ import annotations

import heapq
import statistics

from ..state.records import PRUNED, SUCCEEDED, WAITING, Assignment, StageState
from ..state.run import RunState

_MOST_SIMULATED = 1000  # waiting tasks. More are spread evenly


def run_ends_at(state: RunState) -> float | None:
    """Of the stages that are running. None if another has yet to have its turn, unless it `needs` one."""
    running: dict[StageState, list[Assignment]] = {}
    for task, assignment in state.assigned.items():
        if assignment.started is not None:
            running.setdefault(state.stage_of[task], []).append(assignment)
    if state.holds or not any(_own_end(each) for assignments in running.values() for each in assignments):
        return None
    if any(stage.counts[WAITING] and stage not in running and not stage.spec.needs for stage in state.stages.values()):
        return None
    ends = [_stage_ends_at(state, stage, assignments) for stage, assignments in running.items()]
    return None if None in ends else round(max(filter(None, ends)))


def _own_end(assignment: Assignment) -> float | None:
    live = assignment.live
    return live.at + live.seconds_left if live and live.seconds_left is not None else None


def _stage_ends_at(state: RunState, stage: StageState, running: list[Assignment]) -> float | None:
    """Each waiting task takes the place of the first to end."""
    lengths = [end - (each.started or 0) for each in running if (end := _own_end(each))]
    if not (lengths or stage.successes):
        return None
    whole = statistics.fmean(lengths) if lengths else stage.mean_wall
    ends = sorted(_own_end(each) or (each.started or 0) + whole for each in running)
    waiting = 0 if state.is_over_budget else stage.counts[WAITING]
    usual = _with_pruning(state, stage) if stage.counts[PRUNED] else whole
    if waiting > _MOST_SIMULATED:
        return max(ends[-1], statistics.fmean(ends) + waiting * usual / len(ends))
    for _ in range(waiting):
        heapq.heapreplace(ends, ends[0] + usual)
    return max(ends)


def _with_pruning(state: RunState, stage: StageState) -> float:
    return statistics.fmean(state.seconds[task] for task in stage.members if state.status[task] in (SUCCEEDED, PRUNED))
