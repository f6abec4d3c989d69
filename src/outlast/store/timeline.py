"""What `why` and the reports need beyond the run's state: past attempts, and the run's main events."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..core.state.records import Assignment
from ..core.state.run import RunState
from ..protocol import facts
from ..protocol.causes import Cause
from ..protocol.facts import AttemptFailed, Fact, RankLog
from .attempts import AttemptIndex, AttemptRecord

Milestone = (
    facts.LeaseOpened
    | facts.Planned
    | facts.RunEnded
    | facts.AgentUp
    | facts.AgentGone
    | facts.NodeStateChanged
    | facts.ProbeOrdered
    | facts.FaultInjected
)


class Timeline:
    """Tell it of each fact before that is applied to the state."""

    def __init__(self) -> None:
        self.ended = AttemptIndex()
        self.milestones: list[Milestone] = []
        self.health_notes: list[facts.Noted] = []
        self.sessions = 0
        self.failed_tasks: set[int] = set()  # the tasks with a failed attempt in the latest session

    def notice(self, state: RunState, fact: Fact) -> None:
        match fact:
            case facts.AttemptsSucceeded():
                self._add_successes(state, fact)
            case AttemptFailed():
                self._add_failure(state, fact)
            case facts.AttemptsRefunded():
                self._refund(fact)
            case facts.AttemptsExcused():
                self._excuse(fact)
            case facts.Noted() if fact.check:
                self.health_notes.append(fact)
            case facts.Planned():
                self.sessions, self.failed_tasks = self.sessions + 1, set()
        if isinstance(fact, Milestone):
            self.milestones.append(fact)

    def attempts(self, state: RunState, task: int) -> list[AttemptRecord]:
        ended, assignment = self.ended.get(task) or [], state.assigned.get(task)
        if assignment is None or assignment.started is None:
            return ended
        running = self._begun(state, task, assignment.agents[0].id, assignment, assignment.started)
        if len(assignment.agents) > 1:
            running.ranks = [RankLog(member.id, None) for member in assignment.agents]
        return [*ended, running]

    def _begun(
        self, state: RunState, task: int, agent: str, given: Assignment | AttemptRecord, started: float
    ) -> AttemptRecord:
        return AttemptRecord(
            task,
            state.attempts[task],
            agent,
            state.agent(agent).node,
            self.sessions,
            given.size,
            given.revision,
            given.gpus,
            started,
            state.generation.get(task, 0),
            given.code,
            given.script,
            given.values,
        )

    def _add_successes(self, state: RunState, fact: facts.AttemptsSucceeded) -> None:
        for success in fact.successes:
            earlier = list(self.ended.get(success.task) or ())
            given = earlier.pop() if fact.late else state.assigned[success.task]
            attempt = self._begun(state, success.task, fact.agent, given, success.started)
            attempt.wall, attempt.cpu, attempt.peak_mb = success.wall, success.cpu, success.peak_mb
            attempt.exit_code, attempt.log, attempt.findings = 0, success.log, success.findings
            attempt.ranks, attempt.result = fact.ranks or None, success.result
            self.ended[success.task] = [*earlier, attempt]

    def _add_failure(self, state: RunState, fact: AttemptFailed) -> None:
        outcome = fact.outcome
        attempt = self._begun(state, fact.task, fact.agent, state.assigned[fact.task], outcome.started)
        attempt.wall, attempt.cpu, attempt.peak_mb = outcome.wall, outcome.cpu, outcome.peak_mb
        attempt.exit_code, attempt.log, attempt.findings = outcome.exit_code, outcome.log, outcome.findings
        attempt.ranks, attempt.failure = fact.ranks or None, fact
        self.ended[fact.task] = [*(self.ended.get(fact.task) or ()), attempt]
        if outcome.cause is not Cause.PRUNED:
            self.failed_tasks.add(fact.task)

    def _refund(self, fact: facts.AttemptsRefunded) -> None:
        for attempt in self._to_revise(fact.tasks):
            if attempt.failure and attempt.failure.evidence.is_blamable and attempt.node == fact.node:
                attempt.is_refunded = True

    def _excuse(self, fact: facts.AttemptsExcused) -> None:
        for attempt in self._to_revise(fact.tasks):
            if attempt.failure and not attempt.is_refunded and attempt.failure.kind == fact.kind:
                attempt.is_excused = True

    def _to_revise(self, tasks: list[int]) -> Iterator[AttemptRecord]:
        """Copies of their attempts in this session, which then take the originals' place."""
        for task in filter(self.ended.__contains__, tasks):
            attempts = [replace(each) for each in self.ended[task]]
            yield from (each for each in attempts if each.session == self.sessions)
            self.ended[task] = attempts
