"""What each fact does to a run's state. There is no policy here, and mypy checks that no fact is left out."""

from __future__ import annotations

from array import array

from ...base.compact.spans import from_spans, ranges_of, to_spans
from ...base.errors import assert_never
from ...protocol import facts, steering
from ...protocol.causes import Cause, EndKind
from ...protocol.facts import Fact
from ...protocol.messages import Departure
from . import apply_agents, apply_attempts, apply_provenance, apply_steering, apply_trials
from .node_history import NodeHistory
from .records import ACTIVE, LISTED, RUNNING, SUCCEEDED, UNLISTED, Export, RetryState, StageState
from .run import RunState

_DEACTIVATE = bytes.maketrans(bytes([ACTIVE]), bytes([LISTED]))
_ENLIST = bytes.maketrans(bytes([UNLISTED]), bytes([LISTED]))


def apply(state: RunState, fact: Fact) -> None:  # noqa: C901, PLR0912, PLR0915 (a table, one case to a fact)
    match fact:
        case facts.MailRead():
            state.agent(fact.agent).cursor = fact.offset
        case facts.AttemptsSucceeded():
            apply_attempts.succeeded(state, fact)
        case facts.TasksAssigned():
            apply_attempts.assigned(state, fact)
        case facts.AttemptsStarted():
            apply_attempts.started(state, fact)
        case facts.ManifestsRecorded():
            state.provenances.manifests.update((each.id, each) for each in fact.new)
            for task, manifests in fact.attempts:
                state.assigned[task].manifests = manifests
        case facts.AttemptFailed():
            apply_attempts.failed(state, fact)
        case facts.FailuresFinal():
            for task in fact.tasks:
                del state.provisional_failures[task]
        case facts.TasksReturned():
            apply_attempts.returned(state, fact)
        case facts.AttemptStopping():
            state.assigned[fact.task].stop = fact.how
        case facts.RankEnded():
            apply_attempts.rank_ended(state, fact)
        case facts.ProbeOrdered():
            apply_attempts.probe_ordered(state, fact)
        case facts.ProbeDropped():
            apply_attempts.probe_dropped(state, fact)
        case facts.AttemptsRefunded():
            apply_attempts.refunded(state, fact)
        case facts.LeaseOpened():
            _lease_opened(state, fact)
        case facts.Planned():
            _planned(state, fact)
        case facts.Noted():
            state.notes.append(fact.text)
        case facts.AddingClosed():
            state.is_closed = True
        case facts.RunEnded():
            state.ending, state.provisional_failures = fact, {}
            state.finished_at = state.handouts if fact.kind is EndKind.DONE else state.finished_at
        case facts.RunCopied():
            _run_copied(state, fact)
        case facts.FaultInjected():
            pass
        case facts.TasksNamed():
            _tasks_named(state, fact)
        case facts.StageListed():
            _stage_listed(state, fact)
        case facts.StageRevised():
            apply_steering.revise(state, state.stages[fact.spec.name], fact.spec)
        case facts.StageAdded():
            apply_steering.stage_added(state, fact.spec)
        case facts.StagePassedOver():
            state.stages[fact.stage].wanted = False
        case facts.StageFailed():
            state.stages[fact.stage].error = fact
        case facts.StageHalted():
            state.stages[fact.stage].halted = fact.why
        case facts.ArrayResubmitted():
            submissions = state.stages[fact.stage].submissions
            submissions.update(dict.fromkeys(fact.names, max(submissions.values(), default=0) + 1))
        case facts.StageMerged():
            stage = state.stages[fact.stage]
            stage.merged_at = stage.merged_at if stage.merged else state.handouts
            stage.merge_editors = sorted({*fact.editors, *(stage.merge_editors if stage.merged else ())})
            stage.merged = fact.done
            stage.merge_versions |= fact.versions
            stage.exports |= {
                each: Export(stage.exports[each].pattern) for each in fact.altered if each in stage.exports
            }
        case facts.ExportsNamed():
            state.stages[fact.stage].exports |= {target: Export(each) for target, each in fact.patterns.items()}
        case facts.ShardExported():
            stage = state.stages[fact.stage]
            stage.exports[fact.target] = Export(stage.exports[fact.target].pattern, fact.task, fact.attempt)
            stage.merge_versions[fact.target] = fact.version
            stage.unexported -= {fact.task} if state.attempts[fact.task] == fact.attempt else set()
        case facts.ExportsRemoved():
            for target in fact.targets:
                state.stages[fact.stage].exports.pop(target, None)
                state.stages[fact.stage].merge_versions.pop(target, None)
        case facts.TasksReset():
            _tasks_reset(state, fact)
        case facts.TrialSampled():
            apply_trials.sampled(state, fact)
        case facts.TasksPruned():
            apply_trials.pruned(state, fact)
        case facts.TasksJudged():
            apply_provenance.judged(state, fact)
        case facts.OldFoldersRemoved():
            state.old_folders.difference_update(from_spans(fact.tasks))
        case facts.TasksWithdrawn():
            _tasks_withdrawn(state, fact)
        case facts.OutputsSeen():
            state.outputs_seen.update(fact.outputs)
        case facts.OutputsPublished():
            for task in fact.tasks:
                state.unpublished.pop(task, None)  # it may have been reset meanwhile
        case facts.JobOrdered():
            apply_agents.job_ordered(state, fact)
        case facts.JobSubmitted():
            apply_agents.job_submitted(state, fact)
        case facts.JobRequeued():
            apply_agents.job_requeued(state, fact)
        case facts.AgentUp():
            apply_agents.agent_up(state, fact)
        case facts.AgentGone():
            apply_agents.agent_gone(state, fact)
        case facts.AgentDead():
            apply_agents.agent_dead(state, fact)
        case facts.NodeStateChanged():
            apply_agents.node_state_changed(state, fact)
        case facts.GpuQuarantined():
            apply_agents.gpu_quarantined(state, fact)
        case facts.ResourcesWrittenOff():
            apply_agents.written_off(state, fact)
        case facts.OutageBegan():
            state.sequence += 1
            state.stages[fact.stage].history.begin(fact, state.sequence)
            state.failing_stages[state.stages[fact.stage]] = None
        case facts.OutageEased():
            state.sequence += 1
            state.stages[fact.stage].history.ease(fact, state.sequence)
        case facts.OutageEnded():
            apply_attempts.outage_ended(state, fact)
        case facts.AttemptsExcused():
            apply_attempts.excused(state, fact)
        case steering.PlanRevised():
            apply_steering.plan_revised(state, fact)
        case steering.StageReopened():
            apply_steering.stage_reopened(state, fact)
        case steering.StageFixed():
            apply_steering.stage_fixed(state, fact)
        case steering.TasksDropped():
            state.stages[fact.stage].dropped, state.dropping = set(from_spans(fact.tasks)), True
        case steering.TasksUnlisted():
            apply_steering.tasks_unlisted(state, fact)
        case steering.AttemptsInvalidated():
            apply_steering.attempts_invalidated(state, fact)
        case steering.HoldChanged():
            apply_steering.hold_changed(state, fact)
        case steering.TasksPrioritized():
            apply_steering.prioritized(state, fact)
        case steering.AgentResized():
            state.agents[fact.agent].cpus = fact.cpus
            apply_agents.refit(state, state.agents[fact.agent])
        case steering.RequestAnswered():
            state.answers.append(fact)
        case _:
            assert_never(fact)


def _lease_opened(state: RunState, fact: facts.LeaseOpened) -> None:
    state.fruitless_leases += (fact.at - state.lease_opened_at,)
    state.lease_opened_at, state.lease = fact.at, fact.lease


def _planned(state: RunState, fact: facts.Planned) -> None:
    state.plan, state.began, state.first_lease = fact.plan, fact.at, state.lease
    state.ending, state.notes, state.node_history, state.fruitless_leases = None, [], NodeHistory(), ()
    state.withdrew = state.is_closed = state.dropping = False
    state.earlier_run_seen_at = state.seen_at
    if fact.plan.is_fresh:
        state.spent = dict.fromkeys(state.spent, 0.0)
    if fact.plan.environment != state.provenances.environments[-1]:
        state.provenances.environments.append(fact.plan.environment)
    state.recent_failures.clear()
    state.provisional_failures.clear()
    state.cancelled.clear()
    state.edits, state.holds, state.priority, state.priority_filters = 0, [], {}, {}
    state.membership = state.membership.translate(_DEACTIVATE)
    state.retired_stages.update(state.stages)
    state.stages, state.failing_stages = {}, {}
    for place, spec in enumerate(fact.plan.stages):
        stage = state.stages[spec.name] = state.retired_stages.pop(spec.name, StageState(spec))
        apply_steering.revise(state, stage, spec)
        stage.place = place
        stage.begin_run()
    for agent in state.agents.values():
        apply_agents.refit(state, agent)
    for stage in state.retired_stages.values():
        _clear_members(state, stage)


def _run_copied(state: RunState, fact: facts.RunCopied) -> None:
    apply_attempts.returned(state, facts.TasksReturned(to_spans(sorted(state.assigned)), fact.at))
    departure = Departure(Cause.CANCELLED, "it belongs to the run that this one was copied from")
    for name in list(state.agents):
        apply_agents.agent_gone(state, facts.AgentGone(name, departure, fact.at, dead=True))
    for name in list(state.unconfirmed):
        apply_agents.agent_dead(state, facts.AgentDead(name))
    state.ending = state.ending or facts.RunEnded(EndKind.STOPPED, "", fact.at)


def _clear_members(state: RunState, stage: StageState) -> None:
    for span in ranges_of(stage.known):
        state.membership[span.start : span.stop] = bytes([UNLISTED]) * len(span)
    stage.members, stage.counts = array("I"), [0] * len(stage.counts)


def _tasks_named(state: RunState, fact: facts.TasksNamed) -> None:
    stage, count = state.stages[fact.stage], len(fact.ids)
    stage.known += (len(state.ids), len(state.ids) + count)
    state.ids.extend(fact.ids)
    state.stage_of += [stage] * count
    state.status += bytes(count)
    state.membership += bytes(count)
    state.attempts.extend(array("I", [0]) * count)
    state.ran_with.extend(array("I", [0]) * count)
    state.made_from.extend(array("I", [0]) * count)
    state.seconds.extend(array("f", [0]) * count)
    state.ran_on.extend(array("I", [0]) * count)


def _stage_listed(state: RunState, fact: facts.StageListed) -> None:
    stage = state.stages[fact.stage]
    if not fact.adds:
        _clear_members(state, stage)
        stage.were_dropped = set()
    stage.listed, stage.wanted, stage.unselected = True, True, fact.unselected
    stage.merged = stage.merged and stage.shard_sets == fact.shard_sets
    stage.shard_sets = fact.shard_sets
    for span in ranges_of(fact.members):
        _enlist(state, stage, span)
    for span in ranges_of(fact.active):
        state.membership[span.start : span.stop] = bytes([ACTIVE]) * len(span)
    if fact.adds:
        state.cancelled.difference_update(from_spans(fact.active))
    else:
        state.cancelled = {task for task in state.cancelled if state.membership[task] == LISTED}
    for task, details in fact.details:
        if state.attempts[task]:
            state.own_revisions[task] = state.own_revisions.get(task, 0) + 1
        if state.has_work(task) and state.details_of(task).get("params") != (details or {}).get("params"):
            state.ran_params.setdefault(task, state.params(task))
        if details:
            state.details[task] = details
        else:
            state.details.pop(task, None)


def _enlist(state: RunState, stage: StageState, span: range) -> None:
    membership = state.membership
    is_all_new = membership.count(UNLISTED, span.start, span.stop) == len(span)
    joining = span if is_all_new else [task for task in span if not membership[task]]
    stage.members.extend(joining)
    statuses = state.status[span.start : span.stop] if is_all_new else bytes(map(state.status.__getitem__, joining))
    for status in range(len(stage.counts)):
        stage.counts[status] += statuses.count(status)
    membership[span.start : span.stop] = membership[span.start : span.stop].translate(_ENLIST)


def _tasks_reset(state: RunState, fact: facts.TasksReset) -> None:
    if fact.fixed:
        state.node_history.forget_unsettled(set(from_spans(fact.tasks)))
    for task in from_spans(fact.tasks):
        if fact.afresh or state.status[task] == SUCCEEDED:
            state.measured.pop(task, None)
        if state.status[task] != RUNNING:
            apply_attempts.reopen(state, task)
        elif fact.afresh:
            state.assigned[task].is_superseded = True
        if fact.afresh:
            apply_provenance.forget(state, task)
            apply_trials.started_afresh(state, task, fact.keeps_values)
        retry_state = state.retry_states.pop(task, None)
        resubmitted_by = retry_state.resubmitted_by if retry_state and not fact.afresh else 0  # its chain goes on
        if retry_state and (retry_state.fenced_by or resubmitted_by):
            state.retry_states[task] = RetryState(fenced_by=retry_state.fenced_by, resubmitted_by=resubmitted_by)
        if fact.afresh and state.attempts[task]:
            state.generation[task] = state.generation.get(task, 0) + 1
        state.metrics.pop(task, None)
        state.pruned_by.pop(task, None)
        state.unpublished.pop(task, None)
        state.stage_of[task].rejects.pop(task, None)
        state.stage_of[task].merged = False


def _tasks_withdrawn(state: RunState, fact: facts.TasksWithdrawn) -> None:
    state.withdrew = True
    for task in from_spans(fact.tasks):
        if state.membership[task] == ACTIVE:
            state.cancelled.add(task)
        state.membership[task] = min(state.membership[task], LISTED)
