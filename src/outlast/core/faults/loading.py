"""A service or a `chat` that cannot start fails once, and not once for each task that needs it."""

from __future__ import annotations

from ...base.taskid import variables_in
from ...protocol.causes import Reason
from ...protocol.facts import AttemptFailed
from ...protocol.plan import Stage
from ..state.records import ACTIVE, FAILED, SUCCEEDED, WAITING, Assignment
from ..state.run import RunState


def doomed_with(state: RunState, failure: AttemptFailed, assignment: Assignment, node_count: int) -> list[int]:
    """The waiting tasks that would fail as this one just has. None while the fault may be that of a node or a GPU."""
    task, stage = failure.task, state.stage_of[failure.task]
    if failure.outcome.diagnosis.reason is not Reason.CANNOT_LOAD or state.status[task] != FAILED:
        return []
    nodes = {each.node for each in state.retry_states[task].failures}
    if state.plan.keep_going or (stage.spec.service and len(nodes) < min(2, node_count)):
        return []
    names, own = _deciding_params(state, task), state.params(task)
    alike = [each for each in stage.members if all(state.params(each).get(name) == own[name] for name in names)]
    older = (state.assigned[each].assigned_at.sequence for each in alike if each in state.assigned)
    if any(sequence <= assignment.assigned_at.sequence for sequence in older):  # these may be loading well
        return []
    if stage.successes and any(state.status[each] == SUCCEEDED for each in alike):
        return []
    return [each for each in alike if state.status[each] == WAITING and state.membership[each] == ACTIVE]


def _deciding_params(state: RunState, task: int) -> set[str]:
    """Those that the recipe passes on to it. A program may read others too, so all count until two have failed."""
    stage, names = state.stage_of[task], state.params(task).keys() - {"shard"}
    if named := names & set(variables_in(_text_of(stage.spec))):
        return named
    failed = (each for each in stage.members if state.status[each] == FAILED)
    kinds = {tuple(map(state.params(each).get, sorted(names))) for each in failed}
    return set() if len(kinds) > 1 else names


def _text_of(spec: Stage) -> str:
    service = spec.service["run"] if spec.service else ""
    return "\n".join(
        [service, spec.setup, spec.workdir or "", *spec.env.values(), *spec.wrap, str(spec.body.to_json())]
    )
