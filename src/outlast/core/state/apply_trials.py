"""The part of `apply` that searches, `best` and budgets go by: values, pruning, metrics and the time spent."""

from __future__ import annotations

from ...base.metrics import Curve
from ...protocol import facts
from ...protocol.outcomes import Findings
from ...protocol.resources import Resources
from .measurements import joined
from .records import PRUNED
from .run import RunState


def sampled(state: RunState, fact: facts.TrialSampled) -> None:
    state.details[fact.task] = {**state.details_of(fact.task), "sampled": fact.values}
    assignment = state.assigned[fact.task]
    assignment.values, assignment.awaits_values = fact.values, False


def started_afresh(state: RunState, task: int, keeps_values: bool) -> None:
    if keeps_values:
        state.repeated.add(task)
        return
    state.repeated.discard(task)
    details = state.details_of(task).copy()
    if details.pop("sampled", None) is None:
        return
    if details:
        state.details[task] = details
    else:
        del state.details[task]


def pruned(state: RunState, fact: facts.TasksPruned) -> None:
    for task in fact.tasks:
        state.set_status(task, PRUNED)
        state.pruned_by[task] = fact.goal
        state.retry_states.pop(task, None)
        state.stage_of[task].fenced.discard(task)


def measured(state: RunState, task: int, findings: Findings, has_succeeded: bool) -> None:
    """An attempt has ended. Only a search needs the points of its curves, and they would fill the memory of a sweep."""
    is_trial = state.stage_of[task].spec.search is not None
    if not (findings.curves or task in state.measured or (findings.metrics and not has_succeeded)):
        return  # `state.metrics` says it all
    found = state.with_earlier_metrics(task, findings)
    if findings.left_nothing and not state.spec(task).checkpoint:
        found = joined(Findings(), findings)
        found.left_nothing = True
    if not is_trial:
        found.curves = {key: _without_points(curve) for key, curve in found.curves.items()}
    state.measured[task] = found.to_json()


def _without_points(curve: Curve) -> Curve:
    return {**curve, "points": []}


def spend(state: RunState, size: Resources, seconds: float) -> None:
    state.spent["cpu"] += seconds * size.cpus * size.nodes
    state.spent["gpu"] += seconds * size.gpus * size.nodes


def spend_on_failure(state: RunState, fact: facts.AttemptFailed) -> None:
    """An attempt that died unseen with an earlier run held nothing while that run stood still."""
    outcome = fact.outcome
    died_unseen = outcome.exit_code is None and outcome.started < state.began
    seconds = max(0, state.earlier_run_seen_at - outcome.started) if died_unseen else outcome.wall
    spend(state, state.assigned[fact.task].size, seconds)
    state.seen_at = fact.at
