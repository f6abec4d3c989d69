"""The part of `apply` that is about attempts. Assigning and succeeding are the path that a million tasks take."""

from __future__ import annotations

from ...base.compact.spans import from_spans
from ...protocol import facts
from ...protocol.causes import Cause, Reason
from ...protocol.outcomes import Findings, Success
from . import apply_provenance
from .node_history import BLAMABLE, Strike
from .provenance import own_digest
from .records import (
    FAILED,
    RUNNING,
    SUCCEEDED,
    WAITING,
    AgentState,
    Assignment,
    Failure,
    Rejects,
    StageState,
    Trouble,
    Unpublished,
)
from .run import RunState
from .stage_history import Slip, Turn, kind_of

MEAN_OVER = 50  # a stage's mean time follows about this many of its latest successes


def assigned(state: RunState, fact: facts.TasksAssigned) -> None:
    agents = tuple(state.agents[name] for name in fact.agents)
    tasks = list(from_spans(fact.tasks))
    stage, size, port = state.stage_of[tasks[0]], fact.size, fact.port
    revision = fact.revision or state.revision(tasks[0])
    assignments, attempts, details = state.assigned, state.attempts, state.details
    status, counts = state.status, stage.counts
    turn, code = Turn(state.serial, stage.slump.worked), state.code(tasks[0])
    for task in tasks:
        if details and task in details:
            digest, settings = own_digest(details[task]), state.settings(task)
            assignments[task] = Assignment(agents, size, revision, digest, turn, state.code(task), settings, port)
        else:
            assignments[task] = Assignment(agents, size, revision, 0, turn, code, stage.settings, port)
        attempts[task] += 1
        counts[status[task]] -= 1
        status[task] = RUNNING
    counts[RUNNING] += len(tasks)
    stage.assignments += 1
    stage.assigned_at = state.handouts = state.handouts + 1
    for agent in agents:
        agent.tasks.update(tasks)
        agent.free = agent.free.less(size, len(tasks))
        agent.used = True
        agent.has_shared_gpus |= size.shares_a_gpu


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
    stage, latest = state.stage_of[first], state.assigned.get(fact.successes[-1].task)
    apply_provenance.succeeded(state, fact, agent)
    if fact.late or len(state.assigned[first].agents) > 1 or not state.membership[first]:
        if first in state.assigned:
            _unassign(state, first)
        reopen(state, first)
        state.set_status(first, SUCCEEDED)
    else:
        _accept_batch(state, fact.successes, stage, agent)
    _learn_from(state, fact.successes, stage, agent, latest.turn if latest else Turn(0, 0))


def _accept_batch(state: RunState, successes: list[Success], stage: StageState, agent: AgentState) -> None:
    assignments, status, held = state.assigned, state.status, agent.tasks
    agent.free = agent.free.less(assignments[successes[0].task].size, -len(successes))
    for success in successes:
        task = success.task
        del assignments[task]
        held.remove(task)
        status[task] = SUCCEEDED
    stage.counts[RUNNING] -= len(successes)
    stage.counts[SUCCEEDED] += len(successes)


def _learn_from(state: RunState, successes: list[Success], stage: StageState, agent: AgentState, turn: Turn) -> None:
    """Keep where they ran and what they found, and bring the stage's times and the node's record up to date."""
    retried, troubles, count = 0, state.troubles, len(successes)
    if agent.place is None:
        agent.place = len(state.finishers)
        state.finishers.append(agent)
    ran_on, place = state.ran_on, agent.place
    for success in successes:
        ran_on[success.task] = place
        if success.task in troubles:
            del troubles[success.task]
            stage.fenced.discard(success.task)
            retried += 1
            state.node_stats.recovered(success.task, agent.node)
        if success.findings:
            _keep_findings(state, success, success.findings, agent)
    walls = [success.wall for success in successes]
    stage.successes += count
    stage.first_success_began = stage.first_success_began or min(success.started for success in successes)
    weight = max(count / stage.successes, min(count / MEAN_OVER, 1))
    stage.mean_wall += (sum(walls) / count - stage.mean_wall) * weight
    stage.longest_wall = max(stage.longest_wall, *walls)
    agent.success_streak += count
    state.node_stats.successes(agent.node, stage.spec.name, count, count - retried, turn)
    state.serial += 1
    stage.slump.success(agent.node, turn, state.serial, min(walls))
    state.barren_leases = 0


def _keep_findings(state: RunState, success: Success, findings: Findings, agent: AgentState) -> None:
    if findings.metrics:
        state.metrics[success.task], state.last_measured = findings.metrics, success.task
    if findings.rejects:
        rejects = Rejects(agent.id, success.attempt, findings.rejects, findings.rejects_bytes)
        state.stage_of[success.task].rejects[success.task] = rejects
    if findings.output:
        state.outputs_seen.pop(success.task, None)
        state.unpublished[success.task] = Unpublished(agent.id, success.attempt, findings.output)
        state.output_bytes[success.task] = findings.output_bytes


def failed(state: RunState, fact: facts.AttemptFailed) -> None:
    task, cause, decision, stage = fact.task, fact.outcome.cause, fact.decision, state.stage_of[fact.task]
    apply_provenance.failed(state, fact)
    assignment = _unassign(state, task)
    for agent in assignment.agents:
        agent.success_streak = 0
    trouble = state.troubles.setdefault(task, Trouble())
    is_excused, diagnosis = stage.slump.excuses(fact.fingerprint, assignment.turn), fact.outcome.diagnosis
    _keep_evidence(state, fact, assignment, is_excused)
    trouble.failures.append(
        Failure(
            node=fact.node,
            cause=cause,
            fingerprint=fact.fingerprint,
            budget=decision.budget,
            whole_allocation=diagnosis.whole_allocation,
            saved=diagnosis.saved,
            is_refunded=is_excused,
            suspects=diagnosis.suspects,
        )
    )
    trouble.avoid, trouble.insist = frozenset(decision.avoid), decision.insist
    trouble.probing = trouble.returns_to = None
    trouble.since, trouble.not_before = fact.at, fact.at + decision.delay
    trouble.lost_with = fact.agent if cause is Cause.NODE_LOST and not fact.ranks else None
    if fact.fenced_by:
        trouble.fenced_by.update(fact.fenced_by)
        stage.fenced.add(task)
    if cause is Cause.PREEMPTED:
        stage.longest_cut = max(stage.longest_cut, fact.outcome.wall)
    if decision.grown:
        stage.learn(state.own_size(task), decision.grown)
        state.escalations += 1
    if decision.again:
        state.set_status(task, WAITING)
    else:
        trouble.given_up_after = fact
        _give_up(state, fact)
    if cause is not Cause.CANCELLED:
        state.recent_failures.append(fact)
    state.barren_leases = 0


def _keep_evidence(state: RunState, fact: facts.AttemptFailed, assignment: Assignment, is_excused: bool) -> None:
    """Count the failure against its node and towards an outage, as far as either may have caused it."""
    task, cause, stage = fact.task, fact.outcome.cause, state.stage_of[fact.task]
    gpus = assignment.gpus_on(state.agent(fact.agent))
    state.serial += 1
    if fact.decision.resumes or fact.decision.grown or state.node_stats.is_sick(fact.node, gpus):
        return
    if fact.outcome.diagnosis.reason is Reason.INPUT_CHANGED:
        return
    if assignment.revision < state.revision(task) and cause is not Cause.NODE_FAULT:
        return  # no attempt from now on runs the same, and so could be its control
    if cause in BLAMABLE or cause is Cause.NOT_STARTED:
        stage.slump.failure(Slip(fact, assignment.turn, state.serial))
        state.slumping[stage] = None
    if cause is not None and cause in BLAMABLE and not is_excused:
        is_first = not any(failure.cause in BLAMABLE for failure in state.troubles[task].failures)
        strike = Strike(task, fact.node, stage.spec.name, cause, gpus, is_first)
        state.node_stats.failure(strike, assignment.turn, state.serial)


def probe_ordered(state: RunState, fact: facts.ProbeOrdered) -> None:
    trouble = state.troubles[fact.task]
    trouble.since, trouble.probes = fact.at, trouble.probes + 1
    if fact.returns:
        trouble.avoid, trouble.returns_to = trouble.avoid - {fact.node}, fact.node
    else:
        trouble.avoid = frozenset(failure.node for failure in trouble.failures) | {fact.node}
        trouble.insist, trouble.probing = True, fact.node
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
                    failure.cause, failure.budget, failure.is_refunded = Cause.NODE_FAULT, None, True
            trouble.not_before = 0
            if trouble.probing == fact.node:
                trouble.probing = None
    for task in fact.reopened:
        reopen(state, task)


def excused(state: RunState, fact: facts.AttemptsExcused) -> None:
    tasks, nodes = set(fact.tasks), set[str]()
    for task in fact.tasks:
        if trouble := state.troubles.get(task):
            for failure in trouble.failures:
                if kind_of(failure.fingerprint) == fact.kind:
                    failure.budget, failure.is_refunded = None, True
            trouble.not_before, trouble.probing = 0, None
            trouble.slumps.add(state.stage_of[task].slump.since or 0)
        nodes.update(state.node_stats.strikes.get(task, ()))
    for name in nodes:
        state.node_stats.forget(state.node_stats.node(name), lambda strike: strike.task in tasks)
    for task in fact.reopened:
        reopen(state, task)


def outage_ended(state: RunState, fact: facts.OutageEnded) -> None:
    slump = state.stages[fact.stage].slump
    for task in slump.outage.victims if slump.outage and fact.has_passed else ():
        if trouble := state.troubles.get(task):
            trouble.avoid, trouble.insist = frozenset(), False
    slump.end(fact.has_passed)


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
