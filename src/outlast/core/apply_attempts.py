"""The part of `apply` that is about attempts. Assigning and succeeding are the path that a million tasks take."""

from __future__ import annotations

from ..base.spans import from_spans
from ..protocol import facts
from ..protocol.causes import Cause
from ..protocol.outcomes import Findings, Success
from .entities import (
    FAILED,
    RUNNING,
    SUCCEEDED,
    WAITING,
    AgentState,
    Assignment,
    Failure,
    StageState,
    Trouble,
    Unpublished,
)
from .node_stats import BLAMABLE
from .state import RunState

MEAN_OVER = 50  # a stage's mean time follows about this many of its latest successes


def assigned(state: RunState, fact: facts.TasksAssigned) -> None:
    agents = tuple(state.agents[name] for name in fact.agents)
    tasks = list(from_spans(fact.tasks))
    stage, size, port = state.stage_of[tasks[0]], fact.size, fact.port
    revision = fact.revision or state.revision(tasks[0])
    assignments, attempts, status, counts, details = (
        state.assigned,
        state.attempts,
        state.status,
        stage.counts,
        state.details,
    )
    for task in tasks:
        digest = state.digest(task) if task in details else stage.digest
        assignments[task] = Assignment(agents, size, revision, digest, port)
        attempts[task] += 1
        counts[status[task]] -= 1
        status[task] = RUNNING
    counts[RUNNING] += len(tasks)
    stage.assignments += 1
    for agent in agents:
        agent.tasks.update(tasks)
        agent.free = agent.free.less(size, len(tasks))
        agent.used = True


def started(state: RunState, fact: facts.AttemptsStarted) -> None:
    for task, at in fact.starts:
        state.assigned[task].started = at
    for task, gpus in fact.devices:
        assignment = state.assigned[task]
        assignment.gpus = {**(assignment.gpus or {}), fact.agent: gpus}


def rank_ended(state: RunState, fact: facts.RankEnded) -> None:
    assignment = state.assigned[fact.task]
    assignment.ranks = {**(assignment.ranks or {}), fact.agent: fact.outcome}


def returned(state: RunState, fact: facts.TasksReturned) -> None:
    for task in from_spans(fact.tasks):
        for agent in _unassign(state, task).agents:
            agent.success_streak = 0
        state.attempts[task] -= 1
        state.set_status(task, WAITING)


def succeeded(state: RunState, fact: facts.AttemptsSucceeded) -> None:
    agent, first = state.agent(fact.agent), fact.successes[0].task
    stage = state.stage_of[first]
    if fact.late or len(state.assigned[first].agents) > 1 or not state.membership[first]:
        if first in state.assigned:
            state.ran_with[first] = _unassign(state, first).digest
        reopen(state, first)
        state.set_status(first, SUCCEEDED)
    else:
        _accept_batch(state, fact.successes, stage, agent)
    _learn_from(state, fact.successes, stage, agent)


def _accept_batch(state: RunState, successes: list[Success], stage: StageState, agent: AgentState) -> None:
    assignments, status, ran_with, held = state.assigned, state.status, state.ran_with, agent.tasks
    agent.free = agent.free.less(assignments[successes[0].task].size, -len(successes))
    for success in successes:
        task = success.task
        ran_with[task] = assignments.pop(task).digest
        held.remove(task)
        status[task] = SUCCEEDED
    stage.counts[RUNNING] -= len(successes)
    stage.counts[SUCCEEDED] += len(successes)


def _learn_from(state: RunState, successes: list[Success], stage: StageState, agent: AgentState) -> None:
    retried, troubles, count = 0, state.troubles, len(successes)
    for success in successes:
        if success.task in troubles:
            del troubles[success.task]
            retried += 1
            state.node_stats.recovered(success.task, agent.node)
        if success.findings:
            _keep_findings(state, success, success.findings, agent)
    walls = [success.wall for success in successes]
    stage.successes += count
    weight = max(count / stage.successes, min(count / MEAN_OVER, 1))
    stage.mean_wall += (sum(walls) / count - stage.mean_wall) * weight
    stage.longest_wall = max(stage.longest_wall, *walls)
    agent.success_streak += count
    state.node_stats.successes(agent.node, stage.spec.name, count, count - retried)
    state.barren_leases = 0


def _keep_findings(state: RunState, success: Success, findings: Findings, agent: AgentState) -> None:
    if findings.metrics:
        state.metrics[success.task] = findings.metrics
    if findings.output:
        state.unpublished[success.task] = Unpublished(agent.id, success.attempt, findings.output)
        state.output_bytes[success.task] = findings.output_bytes


def failed(state: RunState, fact: facts.AttemptFailed) -> None:
    task, cause, decision, stage = fact.task, fact.outcome.cause, fact.decision, state.stage_of[fact.task]
    assignment = _unassign(state, task)
    state.ran_with[task] = assignment.digest  # for a success that comes late
    for agent in assignment.agents:
        agent.success_streak = 0
    trouble = state.troubles.setdefault(task, Trouble())
    if cause is not None and cause in BLAMABLE and not decision.resumes and not decision.grown:
        is_first = not any(failure.cause in BLAMABLE for failure in trouble.failures)
        state.node_stats.failure(fact.node, stage.spec.name, task, cause, is_first)
    whole_allocation = fact.outcome.diagnosis.whole_allocation
    trouble.failures.append(Failure(fact.node, cause, fact.fingerprint, decision.budget, whole_allocation))
    trouble.avoid, trouble.insist, trouble.probing = frozenset(decision.avoid), decision.insist, None
    trouble.since, trouble.not_before = fact.at, fact.at + decision.delay
    trouble.lost_with = fact.agent if cause is Cause.NODE_LOST and not fact.ranks else None
    trouble.fenced_by.update(fact.fenced_by)
    if cause is Cause.PREEMPTED:
        stage.longest_cut = max(stage.longest_cut, fact.outcome.wall)
    if decision.grown:
        stage.learned[state.own_size(task) or stage.spec.resources] = decision.grown
    if decision.again:
        state.set_status(task, WAITING)
    else:
        trouble.given_up_after = fact
        _give_up(state, fact)
    if cause is not Cause.CANCELLED:
        state.recent_failures.append(fact)
    state.barren_leases = 0


def probe_ordered(state: RunState, fact: facts.ProbeOrdered) -> None:
    trouble = state.troubles[fact.task]
    trouble.avoid, trouble.insist, trouble.since = trouble.avoid | {fact.node}, True, fact.at
    trouble.probing = fact.node
    reopen(state, fact.task)


def probe_dropped(state: RunState, fact: facts.ProbeDropped) -> None:
    trouble = state.troubles[fact.task]
    trouble.probing = None
    assert trouble.given_up_after is not None  # only such a task is probed
    _give_up(state, trouble.given_up_after)


def refunded(state: RunState, fact: facts.AttemptsRefunded) -> None:
    for task in fact.tasks:
        if trouble := state.troubles.get(task):
            for failure in trouble.failures:
                if failure.node == fact.node and failure.cause in BLAMABLE:
                    failure.cause, failure.budget = Cause.NODE_FAULT, None
            if trouble.probing == fact.node:
                trouble.probing = None
    for task in fact.reopened:
        reopen(state, task)


def reopen(state: RunState, task: int) -> None:
    trouble = state.troubles.get(task)
    if trouble and trouble.given_up_after:
        _group_of(state, trouble.given_up_after).pop(task, None)
    state.set_status(task, WAITING)


def _give_up(state: RunState, failure: facts.AttemptFailed) -> None:
    state.set_status(failure.task, FAILED)
    _group_of(state, failure)[failure.task] = failure


def _group_of(state: RunState, failure: facts.AttemptFailed) -> dict[int, facts.AttemptFailed]:
    return state.groups.setdefault((state.stage_of[failure.task].spec.name, failure.fingerprint), {})


def _unassign(state: RunState, task: int) -> Assignment:
    assignment = state.assigned.pop(task)
    for agent in assignment.agents:
        agent.tasks.remove(task)
        agent.free = agent.free.less(assignment.size, -1)
    return assignment
