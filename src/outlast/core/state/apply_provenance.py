"""The part of `apply` that keeps what each task's result or progress was made from, and whether that is stale."""

from __future__ import annotations

from ...base.compact.spans import from_spans
from ...protocol import facts
from ...protocol.causes import Cause
from ...protocol.outcomes import Findings
from ...protocol.provenance import Change, ChangeKind, Verdict
from .provenance import NOTHING, Provenance, own_digest
from .records import AgentState
from .run import RunState

_NO_FINDINGS = Findings()
_RESUMED = Change(ChangeKind.RESUMED, "")


def succeeded(state: RunState, fact: facts.AttemptsSucceeded, agent: AgentState) -> None:
    environment = state.jobs[agent.job].environment
    for success in fact.successes:
        _attempt_ended(state, success.task, environment, success.findings or _NO_FINDINGS, success.wall)
    if state.plan.held_open and not state.stage_of[fact.successes[0].task].spec.body.uses_worker:
        state.ended_in.update((success.task, state.sequence) for success in fact.successes)


def failed(state: RunState, fact: facts.AttemptFailed) -> None:
    task, assignment = fact.task, state.assigned[fact.task]
    if assignment.is_superseded:  # what it has left is in a folder that its task no longer uses
        return
    first = assignment.agents[0]
    own = (assignment.ranks or {}).get(first.id) or (fact.outcome if fact.agent == first.id else None)
    findings = own.findings if own else _NO_FINDINGS
    _attempt_ended(state, task, state.jobs[first.job].environment, findings, fact.outcome.wall)
    if state.plan.held_open:
        state.ended_in[task] = state.sequence
    # A pruned trial's metrics are its result, and an array's files are not in the task's folder.
    if fact.outcome.cause is Cause.PRUNED or state.may_have_array_files(task):
        return
    if findings.left_nothing:
        forget(state, task)
    elif not (state.carries_on(task) or fact.decision.keeps_job or fact.decision.resumes):
        # Its record stays, for a success that comes late.
        state.stale.pop(task, None)
        state.kept.pop(task, None)


def _attempt_ended(state: RunState, task: int, environment: int, findings: Findings, wall: float) -> None:
    table, assignment = state.provenances, state.assigned.get(task)
    manifests = findings.manifests or (assignment.manifests if assignment else ())
    # A success that comes late has no assignment. Its settings were recorded when it was given up for lost.
    settings = assignment.settings if assignment else table[state.made_from[task]].settings
    record = Provenance(settings, environment, tuple(manifests), findings.programs, findings.inputs or "")
    if state.made_from[task] and state.carries_on(task) and not findings.is_afresh:
        record, wall = _resumed(state, task, record), state.seconds[task] + wall
    elif state.may_have_array_files(task):
        record = _resumed(state, task, record)
    state.made_from[task], state.seconds[task] = table.number_of(record), wall
    if assignment:
        state.ran_with[task] = assignment.digest
        if task in state.ran_params and assignment.digest == own_digest(state.details.get(task)):
            del state.ran_params[task]
    if findings.written:
        table.written.update(findings.written)


def _resumed(state: RunState, task: int, record: Provenance) -> Provenance:
    """If a file was edited between the attempts, the record has both versions, and so can never be current."""
    earlier = state.provenances[state.made_from[task]]
    for marks in (state.stale, state.kept):
        if task in marks and _RESUMED not in marks[task]:
            marks[task] += (_RESUMED,)
    return record._replace(
        manifests=tuple(dict.fromkeys(earlier.manifests + record.manifests)),
        old_programs=record.old_programs or earlier.old_programs,
        old_inputs=record.old_inputs or earlier.old_inputs,
    )


def forget(state: RunState, task: int) -> None:
    """The task has neither a result nor progress."""
    state.made_from[task], state.seconds[task] = NOTHING, 0
    for marks in (state.stale, state.kept, state.ran_params):
        marks.pop(task, None)


def judged(state: RunState, fact: facts.TasksJudged) -> None:
    changes = tuple(fact.changes)
    for task in from_spans(fact.tasks):
        state.stale.pop(task, None)
        if fact.verdict is Verdict.MARK:
            state.stale[task] = changes
        elif fact.verdict is Verdict.KEEP:
            state.kept[task] = changes
        elif fact.verdict is Verdict.CURRENT:
            state.kept.pop(task, None)
        else:
            state.rerun_for[task] = changes
            if state.has_task_dir(task):
                state.old_folders.add(task)
