"""The journal read back: the run's state, and with it every attempt's story."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

from ..base.errors import OutlastError, did_you_mean
from ..base.taskid import params_of
from ..base.text import some_of
from ..core.apply import apply
from ..core.dependencies import Dependencies
from ..core.entities import Assignment
from ..core.index import TaskIndex
from ..core.node_stats import BLAMABLE
from ..core.slump import kind_of
from ..core.state import RunState
from ..protocol import facts
from ..protocol.causes import Cause
from ..protocol.facts import AttemptFailed, Fact, RankLog
from ..protocol.folder import RunFolder
from ..protocol.outcomes import OWN_FILE, Findings, LogPlace
from ..protocol.paths import AgentFolder, attempt_name
from ..protocol.resources import Resources
from . import journal

TAIL_BYTES = 16384
_CHUNK_BYTES = 1 << 16
_NO_FINDINGS = Findings()

# What a run's story is told from, besides its attempts.
Milestone = (
    facts.LeaseOpened
    | facts.Planned
    | facts.RunEnded
    | facts.AgentUp
    | facts.AgentGone
    | facts.NodeJudged
    | facts.ProbeOrdered
    | facts.FaultInjected
)


def replay(folder: RunFolder) -> RunState:
    state = RunState()
    journal.Reader(folder, functools.partial(apply, state)).read()
    Dependencies(state).settle()
    return state


def replay_session(folder: RunFolder, session: str) -> RunState | None:
    """The state in which that `run` left the run, whatever later ones did. None if it never began."""
    state, is_over = RunState(), False

    def take(fact: Fact) -> None:
        nonlocal is_over
        is_over = is_over or (isinstance(fact, facts.Planned) and state.plan.session == session)
        if not is_over:
            apply(state, fact)

    journal.Reader(folder, take).read()
    Dependencies(state).settle()
    return state if state.plan.session == session else None


def task_dir(folder: RunFolder, state: RunState, task: int) -> str | None:
    return folder.task_dir(state.ids[task], state.generation.get(task, 0)) if state.has_task_dir(task) else None


@dataclass(slots=True)
class AttemptRecord:
    """One attempt, running or ended, as commands and reports show it."""

    task: int
    number: int
    agent: str
    node: str
    session: int
    size: Resources
    revision: int  # of its task's spec
    gpus: dict[str, list[str]] | None  # by agent
    started: float
    generation: int  # how often its task had been started afresh
    code: str  # the digest of its frozen code, or else the git commit
    wall: float | None = None  # None while it runs
    cpu: float | None = None
    peak_mb: int | None = None
    exit_code: int | None = None
    log: LogPlace | None = None
    ranks: list[RankLog] | None = None
    findings: Findings | None = None
    result: str = ""  # of a Python call that succeeded
    failure: AttemptFailed | None = None  # with its evidence, and the decision on it
    is_refunded: bool = False  # its node, or one of its GPUs, was found to be at fault
    is_excused: bool = False  # it failed of an outage

    @property
    def cause(self) -> Cause | None:
        if self.failure is None:
            return None
        if self.is_excused and self.failure.outcome.cause in BLAMABLE:
            return Cause.TRANSIENT
        return Cause.NODE_FAULT if self.is_refunded else self.failure.outcome.cause

    @property
    def why(self) -> str | None:
        return self.failure.outcome.diagnosis.why if self.failure else None

    @property
    def tail(self) -> list[str]:
        return self.failure.outcome.tail if self.failure else []

    @property
    def is_to_resume(self) -> bool:
        return self.failure is not None and self.failure.outcome.diagnosis.resume

    @property
    def found(self) -> Findings:
        return self.findings or _NO_FINDINGS

    @property
    def ended(self) -> float | None:
        return None if self.wall is None else self.started + self.wall

    @property
    def succeeded(self) -> bool:
        return self.wall is not None and self.failure is None


class History:
    """All that the journal holds, for reading only. `refresh` costs what has been added since."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._start_over()
        self.refresh()

    def _start_over(self) -> None:
        self.state = RunState()
        self.dependencies = Dependencies(self.state)
        self.index = TaskIndex(self.state)
        self.milestones: list[Milestone] = []
        self.health_notes: list[facts.Noted] = []
        self.sessions = 0
        self._ended: dict[int, list[AttemptRecord]] = {}
        self._reader = journal.Reader(self.folder, self._apply)

    def refresh(self) -> bool:
        """Whether anything is new."""
        before = self._reader.position
        if not self._reader.read():
            self._start_over()
            self._reader.read()
        self._settle()
        return self._reader.position != before

    def _settle(self) -> None:
        self.dependencies.settle()

    def attempts(self, task: int) -> list[AttemptRecord]:
        ended, assignment = self._ended.get(task, []), self.state.assigned.get(task)
        if assignment is None or assignment.started is None:
            return ended
        running = self._begun(task, assignment.agents[0].id, assignment, assignment.started)
        if len(assignment.agents) > 1:
            running.ranks = [RankLog(member.id, None) for member in assignment.agents]
        return [*ended, running]

    def find(self, part: str) -> int:
        """The task with this id, or the only one whose id holds this text."""
        ids = self.state.ids
        if part in ids:
            return ids.index(part)
        found = [task for task, task_id in enumerate(ids) if part in task_id]
        found = [task for task in found if self.state.membership[task]] or found
        # seed=1 means that value, not seed=10 as well.
        whole = [task for task in found if part + "," in ids[task] or part + "]" in ids[task]]
        if len(found := whole or found) == 1:
            return found[0]
        if not found and (found := self._with_params(part)) and len(found) == 1:
            return found[0]
        if not found:
            raise OutlastError(f'No task\'s id holds "{part}". {did_you_mean(part, ids)}')
        raise OutlastError(f'"{part}" fits {some_of([ids[task] for task in found], 5)}. Give more of the id.')

    def _with_params(self, typed: str) -> list[int]:
        """In any order, as in `lr=1,wd=0` or `train[wd=0,lr=1]`."""
        stage, bracket, _ = typed.partition("[")
        try:
            wanted = params_of(typed if bracket else f"[{typed}]").items()
        except ValueError:  # a quoted value that is no JSON
            return []
        state = self.state
        members = (
            task for each in state.stages.values() if not bracket or each.spec.name == stage for task in each.members
        )
        return [task for task in members if wanted <= state.params(task).items()] if wanted else []

    def logs(self, attempt: AttemptRecord) -> list[Log]:
        """One for each of its nodes."""
        name = attempt_name(attempt.task, attempt.number)
        ranks = attempt.ranks or [RankLog(attempt.agent, attempt.log)]
        return [Log(self.folder.agent(rank.agent), name, self.state.agent(rank.agent).node, rank.log) for rank in ranks]

    def _apply(self, fact: Fact) -> None:
        if isinstance(fact, facts.AttemptsSucceeded):
            self._add_successes(fact)
        elif isinstance(fact, AttemptFailed):
            self._add_failure(fact)
        elif isinstance(fact, facts.AttemptsRefunded):
            self._refund(fact)
        elif isinstance(fact, facts.AttemptsExcused):
            self._excuse(fact)
        elif isinstance(fact, facts.Noted) and fact.check:
            self.health_notes.append(fact)
        elif isinstance(fact, Milestone):
            self.milestones.append(fact)
            self.sessions += isinstance(fact, facts.Planned)
        apply(self.state, fact)
        self.dependencies.notice(fact)

    def _begun(self, task: int, agent: str, given: Assignment | AttemptRecord, started: float) -> AttemptRecord:
        number, node = self.state.attempts[task], self.state.agent(agent).node
        return AttemptRecord(
            task,
            number,
            agent,
            node,
            self.sessions,
            given.size,
            given.revision,
            given.gpus,
            started,
            self.state.generation.get(task, 0),
            given.code,
        )

    def _add_successes(self, fact: facts.AttemptsSucceeded) -> None:
        for success in fact.successes:
            earlier = self._ended.setdefault(success.task, [])
            given = earlier.pop() if fact.late else self.state.assigned[success.task]
            attempt = self._begun(success.task, fact.agent, given, success.started)
            attempt.wall, attempt.cpu, attempt.peak_mb = success.wall, success.cpu, success.peak_mb
            attempt.exit_code, attempt.log, attempt.findings = 0, success.log, success.findings
            attempt.ranks, attempt.result = fact.ranks or None, success.result
            earlier.append(attempt)

    def _add_failure(self, fact: AttemptFailed) -> None:
        outcome = fact.outcome
        attempt = self._begun(fact.task, fact.agent, self.state.assigned[fact.task], outcome.started)
        attempt.wall, attempt.cpu, attempt.peak_mb = outcome.wall, outcome.cpu, outcome.peak_mb
        attempt.exit_code, attempt.log, attempt.findings = outcome.exit_code, outcome.log, outcome.findings
        attempt.ranks, attempt.failure = fact.ranks or None, fact
        self._ended.setdefault(fact.task, []).append(attempt)

    def _refund(self, fact: facts.AttemptsRefunded) -> None:
        for attempt in self._of_this_session(fact.tasks):
            attempt.is_refunded |= attempt.node == fact.node and attempt.cause in BLAMABLE

    def _excuse(self, fact: facts.AttemptsExcused) -> None:
        for attempt in self._of_this_session(fact.tasks):
            if attempt.failure and not attempt.is_refunded and kind_of(attempt.failure.fingerprint) == fact.kind:
                attempt.is_excused = True

    def _of_this_session(self, tasks: list[int]) -> Iterator[AttemptRecord]:
        return (each for task in tasks for each in self._ended.get(task, ()) if each.session == self.sessions)


@dataclass
class Log:
    """One node's output of one attempt, wherever its agent put it."""

    folder: AgentFolder
    name: str
    node: str
    place: LogPlace | None  # None if the attempt is running, or its agent never said

    @property
    def path(self) -> str | None:
        """Of its own file, if it has one."""
        path = self.folder.log(self.name)
        return path if (self.place is None or self.place.offset == OWN_FILE) and os.path.exists(path) else None

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        is_packed = self.place is not None and self.place.offset != OWN_FILE
        offset, length = self.place if self.place and is_packed else (0, 1 << 62)
        try:
            with open(self.folder.packed_log if is_packed else self.folder.log(self.name), "rb") as file:
                file.seek(offset + start)
                while start < length and (data := file.read(min(_CHUNK_BYTES, length - start))):
                    start += len(data)
                    yield data
        except FileNotFoundError:  # it printed nothing
            return

    def tail(self, size: int = TAIL_BYTES) -> bytes:
        length = self.place.length if self.place else 0
        if path := self.path:
            length = os.path.getsize(path)
        return b"".join(self.chunks(max(0, length - size)))[-size:]
