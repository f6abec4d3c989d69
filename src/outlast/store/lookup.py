"""Finding the task that a user means by a part of its id."""

from __future__ import annotations

from ..base.errors import OutlastError, did_you_mean
from ..base.taskid import pair, params_of
from ..base.text import some_of
from ..core.state.run import RunState


def find_task(state: RunState, part: str) -> int:
    """The task with this id, or the only one whose id holds this text."""
    ids, holders, whole = state.ids, list[int](), list[int]()
    for task in ids.holding(part):
        if (task_id := ids[task]) == part:
            return task
        holders.append(task)
        if part + "," in task_id or part + "]" in task_id:  # seed=1 means that value, not seed=10 as well
            whole.append(task)
    if members := [task for task in holders if state.membership[task]]:
        holders, whole = members, [task for task in whole if state.membership[task]]
    found = whole or holders or _with_params(state, part)
    if not found:
        raise OutlastError(f'No task\'s id holds "{part}". {did_you_mean(part, ids)}')
    if len(found) > 1:
        raise OutlastError(f'"{part}" fits {some_of(found, 5, ids.__getitem__)}. Give more of the id.')
    return found[0]


def _with_params(state: RunState, typed: str) -> list[int]:
    """In any order, as in `lr=1,wd=0` or `train[wd=0,lr=1]`."""
    stage, bracket, _ = typed.partition("[")
    try:
        wanted = params_of(typed if bracket else f"[{typed}]").items()
    except ValueError:  # a quoted value that is no JSON
        return []
    if not wanted:
        return []
    longest = max((pair(key, value) for key, value in wanted), key=len)
    likely = sorted({*state.ids.holding(longest), *state.details})  # details hold the parameters that ids do not
    members = (task for task in likely if state.membership[task])
    in_stage = (task for task in members if not bracket or state.stage_of[task].spec.name == stage)
    return [task for task in in_stage if wanted <= state.params(task).items()]
