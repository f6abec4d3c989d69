"""The part of `apply` that is about attempts. Assigning and succeeding are the path that a million tasks take."""

from __future__ import annotations

from ...base.compact.spans import from_spans
from ...protocol import facts
from ...protocol.causes import Cause, Reason
from ...protocol.outcomes import Findings, Success
from . import apply_provenance, apply_trials
from .node_history import FailureRecord
from .provenance import own_digest
from .records import (
    FAILED,
    RUNNING,
    SUCCEEDED,
    WAITING,
    AgentState,
    Assignment,
    FolderHost,
    PastFailure,
    Rejects,
    RetryState,
    StageState,
    Unpublished,
)
from .run import RunState
from .stage_history import AssignedAt, StageFailure

MEAN_OVER = 50  # a stage's mean time follows about this many of its latest successes


def assigned(state: RunState, fact: facts.TasksAssigned) -> None:
    agents = tuple(state.agents[name] for name in fact.agents)
    tasks = list(from_spans(fact.tasks))
    stage, size, port = state.stage_of[tasks[0]], fact.size, fact.port
    revision = fact.revision or state.revision(tasks[0])
    assignments, attempts, details = state.assigned, state.attempts, state.details
    status, counts = state.status, stage.counts
    assigned_at, code = AssignedAt(state.sequence, stage.history.worked), state.code(tasks[0])
    script = stage.spec.run
    for task in tasks:
        if details and task in details:
            own = details[task]
            made_from = state.code(task), state.settings(task), own.get("run") or state.spec(task).run
            assignments[task] = Assignment(agents, size, revision, own_digest(own), assigned_at, *made_from, port)
        else:
            assignments[task] = Assignment(agents, size, revision, 0, assigned_at, code, stage.settings, script, port)
        attempts[task] += 1
        counts[status[task]] -= 1
        status[task] = RUNNING
    for task in tasks if stage.spec.search else ():
        assignments[task].values = state.details_of(task).get("sampled")
        assignments[task].awaits_values = state.lacks_values(task)
    counts[RUNNING] += len(tasks)
    stage.assignments += 1
    stage.last_handout = state.handouts = state.handouts + 1
    for agent in agents:
        agent.tasks.update(tasks)
        agent.free = agent.free.less(size, len(tasks))
        agent.used = True
        agent.has_shared_gpus |= size.shares_a_gpu


def started(state: RunState, fact: facts.AttemptsStarted) -> None:
    for task, at in fact.starts:
        state.assigned[task].started = state.seen_at = at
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
    if latest:  # a success that comes late was paid for when it was given up
        apply_trials.spend(state, latest.size, sum(success.wall for success in fact.successes))
    state.seen_at = fact.at
    if fact.late or len(state.assigned[first].agents) > 1 or not state.membership[first]:
        if first in state.assigned:
            _unassign(state, first)
        reopen(state, first)
        state.set_status(first, SUCCEEDED)
    else:
        _accept_batch(state, fact.successes, stage, agent)
    assigned_at = latest.assigned_at if latest else AssignedAt(0, 0)
    _learn_from(state, fact.successes, stage, agent, assigned_at)
    state.sequence += 1
    stage.history.success(agent.node, assigned_at, state.sequence, fact.is_long)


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


def _learn_from(
    state: RunState, successes: list[Success], stage: StageState, agent: AgentState, assigned_at: AssignedAt
) -> None:
    """Keep where they ran and what they found, and bring the stage's times and the node's record up to date."""
    retried, retry_states, count = 0, state.retry_states, len(successes)
    if agent.place is None:
        agent.place = len(state.finishers)
        state.finishers.append(agent)
    ran_on, place = state.ran_on, agent.place
    for success in successes:
        ran_on[success.task] = place
        if success.task in retry_states:
            del retry_states[success.task]
            stage.fenced.discard(success.task)
            retried += 1
            state.node_history.recovered(success.task, agent.node)
        if success.findings or success.attempt > 1:
            apply_trials.measured(state, success.task, success.findings or Findings(), has_succeeded=True)
        if success.findings:
            _keep_findings(state, success, success.findings, agent)
    walls = [success.wall for success in successes]
    stage.successes += count
    stage.first_success_began = stage.first_success_began or min(success.started for success in successes)
    weight = max(count / stage.successes, min(count / MEAN_OVER, 1))
    stage.mean_wall += (sum(walls) / count - stage.mean_wall) * weight
    stage.longest_wall = max(stage.longest_wall, *walls)
    agent.success_streak += count
    state.node_history.successes(agent.node, stage.spec.name, count, count - retried, assigned_at)
    state.fruitless_leases = ()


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
        if "export" in state.details_of(success.task):
            state.stage_of[success.task].unexported.add(success.task)


def failed(state: RunState, fact: facts.AttemptFailed) -> None:
    task, cause, decision, stage = fact.task, fact.outcome.cause, fact.decision, state.stage_of[fact.task]
    apply_provenance.failed(state, fact)
    apply_trials.spend_on_failure(state, fact)
    assignment = _unassign(state, task)
    if not assignment.is_superseded:
        apply_trials.measured(state, task, fact.outcome.findings, has_succeeded=False)
    for agent in assignment.agents:
        agent.success_streak = 0
    retry_state = state.retry_states.setdefault(task, RetryState())
    _keep_evidence(state, fact, assignment)
    retry_state.failures.append(PastFailure.of(fact))
    retry_state.avoid, retry_state.needs_other_node = frozenset(decision.avoid), decision.needs_other_node
    retry_state.probing = retry_state.returns_to = None
    retry_state.needs_own_gpu |= decision.needs_own_gpu
    _keep_folder_host(state, fact, assignment.agents[0])
    _keep_job(state, fact)
    retry_state.since, retry_state.not_before = fact.at, fact.at + decision.delay
    retry_state.lost_with = fact.agent if cause is Cause.NODE_LOST and not fact.ranks else None
    if fact.fenced_by:
        retry_state.fenced_by.update(fact.fenced_by)
        stage.fenced.add(task)
    if cause is Cause.PREEMPTED:
        stage.longest_cut = max(stage.longest_cut, fact.outcome.wall)
    if decision.grown:
        stage.learn(state.own_size(task), decision.grown)
        state.escalations += 1
    if decision.again:
        state.set_status(task, WAITING)
    else:
        retry_state.given_up_after = fact
        _give_up(state, fact)
    if not (cause and cause.was_asked_for):
        state.recent_failures.append(fact)
    state.fruitless_leases = ()


def _keep_job(state: RunState, fact: facts.AttemptFailed) -> None:
    """A batch script's next attempt is its job requeued, the job that it has submitted, or else a new one."""
    retry_state, keeps_job = state.retry_states[fact.task], fact.decision.keeps_job
    is_requeued = keeps_job and fact.once  # without a scheduler, it is only given the same id
    retry_state.keeps_job_of = fact.agent if is_requeued else None
    state.agent(fact.agent).reserved_for = fact.task if is_requeued else None
    retry_state.job_since = (retry_state.job_since or fact.attempt) if keeps_job else 0
    if fact.outcome.diagnosis.reason is Reason.RESUBMITTED:
        retry_state.resubmitted_by = fact.attempt


def _keep_folder_host(state: RunState, fact: facts.AttemptFailed, agent: AgentState) -> None:
    """On SSH hosts, what the attempt has saved may be on its host alone."""
    if not (state.plan.site.is_remote and state.has_task_dir(fact.task) and agent.hello):
        return
    others = [each for each in state.folder_hosts.get(fact.task, ()) if each.node != agent.node]
    state.folder_hosts[fact.task] = [FolderHost(agent.node, agent.hello.shared), *others]
    if not (agent.hello.shared or fact.decision.avoid):
        state.retry_states[fact.task].returns_to = agent.node


def _keep_evidence(state: RunState, fact: facts.AttemptFailed, assignment: Assignment) -> None:
    task, evidence, stage = fact.task, fact.evidence, state.stage_of[fact.task]
    state.sequence += 1
    if evidence.counts_for_stage:
        stage.history.failure(StageFailure(fact, assignment.assigned_at, state.sequence))
        state.failing_stages[stage] = None
    if evidence.counts_for_node:
        gpus = assignment.gpus_on(state.agent(fact.agent))
        is_first = not any(failure.is_blamable for failure in state.retry_states[task].failures)
        record = FailureRecord(
            task, fact.node, stage.spec.name, fact.outcome.cause, gpus, is_first, evidence.has_failed_elsewhere
        )
        state.node_history.failure(record, assignment.assigned_at, state.sequence)


def probe_ordered(state: RunState, fact: facts.ProbeOrdered) -> None:
    retry_state = state.retry_states[fact.task]
    retry_state.since, retry_state.probes = fact.at, retry_state.probes + 1
    if fact.returns:
        retry_state.avoid, retry_state.returns_to = retry_state.avoid - {fact.node}, fact.node
    else:
        retry_state.avoid = frozenset(failure.node for failure in retry_state.failures) | {fact.node}
        retry_state.needs_other_node, retry_state.probing = True, fact.node
    reopen(state, fact.task)


def probe_dropped(state: RunState, fact: facts.ProbeDropped) -> None:
    retry_state = state.retry_states[fact.task]
    retry_state.probing = None
    assert retry_state.given_up_after is not None  # only such a task is probed
    _give_up(state, retry_state.given_up_after)


def refunded(state: RunState, fact: facts.AttemptsRefunded) -> None:
    for task in fact.tasks:
        if retry_state := state.retry_states.get(task):
            for failure in retry_state.failures:
                if failure.node == fact.node and failure.is_blamable:
                    failure.budget, failure.is_refunded = None, True
            retry_state.not_before = 0
            if retry_state.probing == fact.node:
                retry_state.probing = None
    for task in fact.reopened:
        reopen(state, task)


def excused(state: RunState, fact: facts.AttemptsExcused) -> None:
    tasks, nodes = set(fact.tasks), set[str]()
    for task in fact.tasks:
        if retry_state := state.retry_states.get(task):
            for failure in retry_state.failures:
                if failure.kind == fact.kind:
                    failure.budget, failure.is_refunded = None, True
            retry_state.not_before, retry_state.probing = 0, None
            retry_state.outages.add(state.stage_of[task].history.since or 0)
        nodes.update(state.node_history.failures.get(task, ()))
    for name in nodes:
        state.node_history.forget(state.node_history.node(name), lambda record: record.task in tasks)
    for task in fact.reopened:
        reopen(state, task)


def outage_ended(state: RunState, fact: facts.OutageEnded) -> None:
    history = state.stages[fact.stage].history
    for task in history.outage.victims if history.outage and fact.has_passed else ():
        if retry_state := state.retry_states.get(task):
            retry_state.avoid, retry_state.needs_other_node = frozenset(), False
    history.end(fact.has_passed)


def reopen(state: RunState, task: int) -> None:
    retry_state = state.retry_states.get(task)
    if retry_state and retry_state.given_up_after:
        _group_of(state, retry_state.given_up_after).pop(task, None)
        state.provisional_failures.pop(task, None)
    state.set_status(task, WAITING)


def _give_up(state: RunState, failure: facts.AttemptFailed) -> None:
    state.set_status(failure.task, FAILED)
    _group_of(state, failure)[failure.task] = state.provisional_failures[failure.task] = failure


def _group_of(state: RunState, failure: facts.AttemptFailed) -> dict[int, facts.AttemptFailed]:
    return state.groups.setdefault((state.stage_of[failure.task].spec.name, failure.fingerprint), {})


def _unassign(state: RunState, task: int) -> Assignment:
    assignment = state.assigned.pop(task)
    for agent in assignment.agents:
        agent.tasks.remove(task)
        agent.free = agent.free.less(assignment.size, -1)
    return assignment
