"""The results of other programs that have used a folder. The latest program's run does not count them."""

from __future__ import annotations

from collections.abc import Iterator

from ..base.compact.spans import from_spans
from ..base.taskid import params_of
from ..core.graph.selection import matches
from ..core.state.records import FAILED, PRUNED, SUCCEEDED
from ..core.state.run import RunState
from ..protocol.plan import Filter, TaskDetails
from ..protocol.provenance import Change, ChangeKind, Changes
from .freshness import check_added
from .history import History

_FUNCTION = Change(ChangeKind.CHANGED, "the function, or a value that it reads,")


def earlier_tasks(state: RunState, only: Filter) -> list[int]:
    """Those that have ended, and that no later task has taken the place of by having the same `params`."""
    if not state.plan.held_open:
        return []
    described = {_description(state, task): task for task in range(len(state.ids))}
    described |= {_description(state, task): task for stage in state.stages.values() for task in stage.members}
    ended = (task for task, status in enumerate(state.status) if status in (SUCCEEDED, FAILED, PRUNED))
    return [
        task
        for task in ended
        if not state.membership[task]
        and described[_description(state, task)] == task
        and matches(only, state.stage_of[task].spec, state.ids[task], state.details.get(task))
    ]


def edits_since(history: History) -> dict[int, Changes]:
    """For those of them whose files have changed. No program has judged that, since none has asked for them again."""
    state = history.state
    if not (tasks := {task: state.details_of(task) for task in earlier_tasks(state, {})}):
        return {}
    changed = check_added(history.folder, state, state.stage_of[next(iter(tasks))].spec, tasks)
    of_files = {task: tuple(each.changes) for each in changed for task in from_spans(each.tasks)}
    return dict.fromkeys(_of_another_function(state, tasks), (_FUNCTION,)) | of_files


def _of_another_function(state: RunState, earlier: dict[int, TaskDetails]) -> Iterator[int]:
    """Than the latest program's calls that have the same columns."""
    latest: dict[frozenset[str], set[int]] = {}
    for details in (state.details_of(task) for stage in state.stages.values() for task in stage.members):
        if "function" in details and "columns" in details:
            latest.setdefault(frozenset(details["columns"]), set()).add(details["function"])
    for task, details in earlier.items():
        functions = latest.get(frozenset(details.get("columns", ())))
        if functions and details.get("function") not in functions:
            yield task


def _is_named(state: RunState, task: int) -> bool:
    """A call without a name gets a new id in each program."""
    details = state.details_of(task)
    return "call" not in details or "given" in details


def _description(state: RunState, task: int) -> object:
    """Equal for tasks that stand for the same row. Hydra's names have the overrides in any order."""
    if not (columns := tuple(sorted(state.details_of(task).get("columns", {}).items()))):
        return task
    name = params_of(state.ids[task]).get("name", state.ids[task]) if _is_named(state, task) else ""
    return columns, *sorted(name.split())
