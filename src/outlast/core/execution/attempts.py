"""An attempt's life, from its start to the one result that is accepted."""

from __future__ import annotations

import dataclasses
from collections import deque

from ...base.compact.spans import to_spans
from ...base.text import plural
from ...protocol import facts
from ...protocol.causes import Cause, Reason, StopKind
from ...protocol.messages import CancelArray, Departure, StopTask, TaskDevices, TaskStart
from ...protocol.outcomes import Diagnosis, Outcome, Success
from ...protocol.plan import INDEX, Stage
from ...protocol.provenance import Manifest, TaskManifests
from ...protocol.resources import Resources
from ..decisions import Recorder, SendMessage
from ..faults import evidence, loading, retry
from ..faults.circuit_breaker import CircuitBreakers
from ..faults.comparison import Comparison
from ..scheduling.placement import Placement, has_the_longest_walltime
from ..scheduling.ready import ReadyQueues
from ..scheduling.topology import Topology
from ..state.provenance import own_digest
from ..state.records import ACTIVE, FAILED, PRUNED, RUNNING, SUCCEEDED, WAITING, AgentState, Assignment, StageState
from . import ranks


class Attempts:
    """Takes agents' reports, in any order and however late. A report on any but a task's latest attempt is ignored."""

    def __init__(
        self,
        out: Recorder,
        topology: Topology,
        queues: ReadyQueues,
        placement: Placement,
        comparison: Comparison,
        breakers: CircuitBreakers,
    ) -> None:
        self._out, self._state, self._topology = out, out.state, topology
        self._queues, self._placement, self._comparison, self._breakers = queues, placement, comparison, breakers
        self.accepted: deque[facts.AttemptsSucceeded] = deque()  # for the engine to pass on

    def held(self, agent: AgentState, task: int) -> Assignment | None:
        """The task's attempt, if this agent has yet to report on it."""
        assignment = self._state.assigned[task] if task in agent.tasks else None
        return None if assignment is None or assignment.has_heard_from(agent) else assignment

    def stop(self, task: int, how: StopKind) -> None:
        assignment = self._state.assigned[task]
        if assignment.awaits_values:  # no agent has heard of it
            self.take_back([task])
            return
        if assignment.stop in (how, StopKind.VOID) or (assignment.stop is StopKind.PRUNE and how is not StopKind.VOID):
            return
        self._out.record(facts.AttemptStopping(task, how))
        for agent in assignment.agents:
            if not assignment.has_heard_from(agent):
                self._out.issue(SendMessage(agent, StopTask(task, how)))

    def cancel(self, tasks: list[int], prunes: bool = False) -> None:
        """Take them out of this run, and stop those that are running."""
        state = self._state
        unfinished = [task for task in tasks if state.status[task] not in (SUCCEEDED, PRUNED)]
        self._out.record(facts.TasksWithdrawn(to_spans(unfinished)))
        for task in unfinished:
            if task in state.assigned:
                self.stop(task, StopKind.PRUNE if prunes else StopKind.CANCEL)
        if prunes:
            self._mark_pruned([task for task in unfinished if state.status[task] == WAITING])

    def take_back(self, tasks: list[int]) -> None:
        """Trials that were assigned, and have not been sent."""
        agents = [agent for task in tasks for agent in self._state.assigned[task].agents]
        if tasks:
            self._out.record(facts.TasksReturned(to_spans(tasks), self._out.now.wall))
            self._queues.put_first(tasks)
            self._placement.wake(agents)

    def _mark_pruned(self, tasks: list[int]) -> None:
        """Not a call that its program has asked for again since it stopped it."""
        state = self._state
        for task in (task for task in tasks if not (state.plan.held_open and state.membership[task] == ACTIVE)):
            search = state.stage_of[task].spec.search
            self._out.record(facts.TasksPruned([task], search.goal if search else None))

    def cancel_array(self, request: CancelArray) -> None:
        """Its array is the tasks of its stage that differ from it only in their index."""
        state, own, stage = self._state, self._state.params(request.task), self._state.stage_of[request.task]
        spans = None if request.spans is None else [range(*span) for span in request.spans]
        statuses = [WAITING] * request.waiting + [RUNNING] * request.running

        def is_named(task: int) -> bool:
            params = state.params(task)
            is_in_a_span = spans is None or any(int(params[INDEX]) in span for span in spans)
            return is_in_a_span and params | {INDEX: own[INDEX]} == own

        live = (task for task in stage.members if state.status[task] in statuses and state.membership[task] == ACTIVE)
        if tasks := [task for task in live if task != request.task and is_named(task)]:
            self.cancel(sorted(tasks))
            self._out.note(
                f"{state.ids[request.task]} ran `scancel` on {plural(len(tasks), 'other task')} of its array."
            )

    def warn_peers(self, agent: AgentState) -> None:
        """Its node is being taken away, and a task's ranks can often save their state only together."""
        for task in sorted(agent.tasks):
            assignment = self._state.assigned[task]
            if len(assignment.agents) > 1 and assignment.stop is None and self._state.spec(task).checkpoint:
                self.stop(task, StopKind.PEER_WARNED)

    def void_unlisted(self) -> None:
        """Stop the attempts of tasks that have left the recipe."""
        for task in [task for task in self._state.assigned if not self._state.membership[task]]:
            self.stop(task, StopKind.VOID)

    def started(self, agent: AgentState, starts: list[TaskStart], devices: list[TaskDevices]) -> None:
        starts = [start for start in starts if start.task in agent.tasks]
        devices = [each for each in devices if each.task in agent.tasks]
        if starts or devices:
            self._out.record(facts.AttemptsStarted(starts, agent.id if devices else "", devices))

    def recorded(self, agent: AgentState, manifests: list[Manifest], attempts: list[TaskManifests]) -> None:
        """An agent that has been given up may still report a success, so its manifests count too."""
        new = [each for each in manifests if each.id not in self._state.provenances.manifests]
        attempts = [each for each in attempts if each.task in agent.tasks]
        if new or attempts:
            self._out.record(facts.ManifestsRecorded(new, attempts))

    def returned(self, agent: AgentState, tasks: list[int]) -> None:
        """The agent never started these."""
        single = []
        for task in tasks:
            assignment = self.held(agent, task)
            if assignment and (len(assignment.agents) == 1 or assignment.awaits_values):
                single.append(task)
            elif assignment:
                self._rank_ended(agent, task, self._unseen(Cause.NOT_STARTED, "one node did not start it", None))
        if single:
            invalidated = [task for task in single if self._state.assigned[task].is_invalidated]
            pruned = [task for task in single if self._state.assigned[task].stop is StopKind.PRUNE]
            self._out.record(facts.TasksReturned(to_spans(single), self._out.now.wall))
            self._mark_pruned(pruned)
            if invalidated:
                self._out.record(facts.TasksReset(to_spans(invalidated), afresh=True))
            self._queues.put_first(single)
            self._placement.wake([agent])

    def lost_with(self, agent: AgentState, departure: Departure) -> None:
        """Close every attempt of an agent that has gone."""
        unstarted = []
        for task in sorted(agent.tasks):
            assignment = self._state.assigned[task]
            may_overlap = not agent.is_dead and self._state.stage_of[task].spec.no_overlap
            is_queued = assignment.started is None and len(assignment.agents) == 1 and not may_overlap
            if is_queued or assignment.awaits_values:
                unstarted.append(task)
            elif not assignment.has_heard_from(agent):
                outcome = self._unseen(departure.cause, departure.why, assignment.started)
                outcome.findings = assignment.live.findings if assignment.live else outcome.findings
                if departure.reason is Reason.ALLOCATION_ENDED:  # nobody has seen what it saved
                    outcome.diagnosis.saved = ""
                self._rank_ended(agent, task, outcome)
        self.returned(agent, unstarted)

    def succeeded(self, agent: AgentState, successes: list[Success]) -> None:
        state = self._state
        batches: dict[tuple[StageState, Resources], list[Success]] = {}
        unusual = []
        for success in successes:
            task = success.task
            assignment = state.assigned[task] if task in agent.tasks else None
            if assignment is None or assignment.stop or len(assignment.agents) > 1:
                unusual.append(success)
            elif state.attempts[task] == success.attempt:
                batches.setdefault((state.stage_of[task], assignment.size), []).append(success)
        for batch in batches.values():
            self._accept(agent, batch)
        for success in unusual:
            outcome = Outcome(Diagnosis(None), 0, success.started, success.wall, log=success.log, success=success)
            self.ended(agent, success.task, success.attempt, outcome)

    def ended(self, agent: AgentState, task: int, attempt: int, outcome: Outcome) -> None:
        if task >= len(self._state.ids) or self._state.attempts[task] != attempt:
            return
        if self.held(agent, task):
            self._rank_ended(agent, task, outcome)
        elif outcome.cause is None and outcome.success and self._was_given_up_for_lost(agent, task):
            self._accept(agent, [outcome.success], late=True)

    def _was_given_up_for_lost(self, agent: AgentState, task: int) -> bool:
        """A late success counts only while no newer attempt can have touched the task's files."""
        state, retry_state = self._state, self._state.retry_states.get(task)
        if agent.gone is None or retry_state is None or retry_state.lost_with != agent.id:
            return False
        return task not in state.assigned and bool(state.membership[task])

    def _unseen(self, cause: Cause, why: str, started: float | None) -> Outcome:
        """For a rank whose end its agent will never report."""
        now = self._out.now.wall
        started = now if started is None else started
        return Outcome(Diagnosis(cause, why), None, started, max(0, now - started))

    def _rank_ended(self, agent: AgentState, task: int, outcome: Outcome) -> None:
        assignment = self._state.assigned[task]
        outcomes = {**(assignment.ranks or {}), agent.id: outcome}
        if len(outcomes) == len(assignment.agents):
            self._conclude(task, assignment, outcomes)
            return
        self._out.record(facts.RankEnded(task, agent.id, outcome))
        if assignment.stop in (StopKind.CANCEL, StopKind.PRUNE, StopKind.VOID, StopKind.PEER_FAILED):
            return
        if outcome.diagnosis.resume:
            self.stop(task, StopKind.PEER_WARNED)
        elif outcome.cause:
            self.stop(task, StopKind.PEER_FAILED)
        elif agent is assignment.agents[0] and self._state.stage_of[task].spec.launch == "head":
            # srun exits 0 when a node dies under it, so each node must answer before this is a success.
            self.stop(task, StopKind.PEER_DONE)

    def _conclude(self, task: int, assignment: Assignment, outcomes: dict[str, Outcome]) -> None:
        agents = assignment.agents
        self._placement.wake(agents)
        logs = [facts.RankLog(agent.id, outcomes[agent.id].log) for agent in agents] if len(agents) > 1 else []
        culprit = ranks.leading_failure(outcomes)
        if culprit is None and assignment.stop is not StopKind.VOID:
            self._accept(agents[0], [ranks.joint_success([outcomes[agent.id] for agent in agents])], logs)
            return
        agent = self._state.agent(culprit) if culprit else agents[0]
        outcome = ranks.with_metrics_of(outcomes[agents[0].id], outcomes[agent.id])
        self._fail(task, assignment, agent, _as_stopped(outcome, assignment.stop), logs)
        if assignment.stop is StopKind.PRUNE:
            self._mark_pruned([task])
        self._follow_edits(task, assignment)

    def _follow_edits(self, task: int, failed: Assignment) -> None:
        """An edit gives failed tasks a fresh budget. So it does one that was running then, and has failed since."""
        state = self._state
        is_invalidated = failed.is_invalidated and not failed.is_superseded
        is_revised = failed.revision < state.revision(task) or failed.digest != own_digest(state.details.get(task))
        if is_invalidated or (is_revised and state.status[task] == FAILED and task not in state.stage_of[task].dropped):
            self._out.record(facts.TasksReset(to_spans([task]), afresh=is_invalidated, fixed=True))

    def _accept(
        self, agent: AgentState, successes: list[Success], logs: list[facts.RankLog] | None = None, late: bool = False
    ) -> None:
        retry_states = self._state.retry_states
        recovered = [success.task for success in successes if success.task in retry_states] if retry_states else []
        invalidated = self._invalidated(successes)
        latest = self._state.assigned.get(successes[-1].task)
        is_long = all(success.wall >= evidence.LONG_ATTEMPT for success in successes)
        fact = facts.AttemptsSucceeded(agent.id, successes, self._out.now.wall, logs or [], late, is_long)
        self._out.record(fact)
        if invalidated:
            self._out.record(facts.TasksReset(to_spans(invalidated), afresh=True))
        self.accepted.append(fact)
        self._placement.wake([agent])
        self._comparison.after_successes(agent.node, latest.assigned_at.sequence if latest else 0, recovered)

    def _spare_the_doomed(self, failure: facts.AttemptFailed, assignment: Assignment) -> None:
        spec = self._state.spec(failure.task)
        node_count = len(self._topology.eligible(spec, assignment.size))
        if doomed := loading.doomed_with(self._state, failure, assignment, node_count):
            self.cancel(doomed)
            self._out.note(
                f"{spec.name}: {plural(len(doomed), 'more task')} would fail as {self._state.ids[failure.task]} has, "
                "and will not be started. Fix that and run again, or add --keep-going to try them all."
            )

    def _invalidated(self, successes: list[Success]) -> list[int]:
        assigned = self._state.assigned
        return [each.task for each in successes if each.task in assigned and assigned[each.task].is_invalidated]

    def _fail(
        self, task: int, assignment: Assignment, agent: AgentState, outcome: Outcome, logs: list[facts.RankLog]
    ) -> None:
        state = self._state
        if outcome.diagnosis.whole_allocation and not has_the_longest_walltime(state, agent):
            outcome = dataclasses.replace(
                outcome, diagnosis=dataclasses.replace(outcome.diagnosis, whole_allocation=False)
            )
        if outcome.diagnosis.reason is Reason.UNHEARD:
            self._out.note(_unheard(state.spec(task)))
        fingerprint = retry.fingerprint(outcome, state.params(task), agent.node)
        preemptible = bool(state.jobs[agent.job].order.preemptible)
        case = retry.Case(
            task,
            assignment.size,
            agent.node,
            agent.once,
            outcome.diagnosis,
            fingerprint,
            assignment.assigned_at,
            preemptible,
            outcome.wall,
        )
        cause, decision = retry.decide(state, self._topology, case)
        diagnosis = dataclasses.replace(outcome.diagnosis, cause=cause)
        silent = [member.id for member in assignment.agents if member.id in state.unconfirmed]
        failure = facts.AttemptFailed(
            task=task,
            attempt=state.attempts[task],
            agent=agent.id,
            node=agent.node,
            once=agent.once,
            outcome=dataclasses.replace(outcome, diagnosis=diagnosis, success=None),
            fingerprint=fingerprint,
            decision=decision,
            evidence=facts.Evidence(),
            at=self._out.now.wall,
            ranks=logs,
            fenced_by=silent if state.stage_of[task].spec.no_overlap else [],
        )
        failure.evidence = evidence.weigh(state, failure, assignment, outcome.cause)
        self._out.record(failure)
        if diagnosis.reason is Reason.CANNOT_LOAD:
            self._spare_the_doomed(failure, assignment)
        if diagnosis.suspects and decision.resumes:
            return
        self._comparison.after_failure(failure, assignment.gpus_on(agent))
        if assignment.revision == state.revision(task):
            self._breakers.after_failure(failure)


def _unheard(stage: Stage) -> str:
    name = stage.checkpoint["signal"] if stage.checkpoint else "its signal"
    return (
        f"No process of {stage.name} handled {name} when it was time to save. Unless it also saves as it goes, it "
        "starts from nothing. Handle that signal, or name another as the checkpoint's `signal`."
    )


def _as_stopped(outcome: Outcome, stop: StopKind | None) -> Outcome:
    """An attempt that we were stopping anyway is not held against its task or its node."""
    cause = Cause.CANCELLED
    if stop is StopKind.PRUNE:
        cause, why = Cause.PRUNED, "it was stopped as hopeless"
    elif stop is StopKind.VOID:
        why = "it was stopped, since its task was changed, removed or redone"
    elif stop is StopKind.CANCEL and outcome.cause in (Cause.NODE_LOST, Cause.PREEMPTED):
        why = "it was cancelled"
    else:
        return outcome
    diagnosis = dataclasses.replace(outcome.diagnosis, cause=cause, why=why, resume=False)
    return dataclasses.replace(outcome, diagnosis=diagnosis)
