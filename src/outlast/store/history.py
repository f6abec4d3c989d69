"""The journal read back: the ledger, and with it every attempt's story."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base.errors import OutlastError, did_you_mean
from ..base.records import Json
from ..base.text import some_of
from ..core.gates import Gates
from ..core.ledger import Ledger
from ..core.state import ATTEMPT, CPU, LOG_AT, LOG_BYTES, MORE, PEAK_MB, STARTED, TASK, WALL
from ..core.tally import BLAMABLE
from ..protocol.outcomes import OWN_FILE
from ..protocol.paths import AgentFolder, attempt_name
from ..protocol.resources import Resources
from . import journal
from .folder import RunFolder

_NOTHING: Json = {}


def replay(folder: RunFolder) -> Ledger:
    ledger = Ledger()
    journal.Reader(folder, ledger.apply).read()
    work_out_skips(ledger)
    return ledger


def work_out_skips(ledger: Ledger) -> Gates:
    gates = Gates(ledger, lambda stage, tasks: None)
    gates.rebuild()
    return gates


@dataclass(slots=True)
class Attempt:
    task: int
    number: int
    agent: str
    node: str
    size: Resources
    session: int
    started: float
    wall: float | None = None  # None while it runs
    cpu: float | None = None
    peak_mb: int | None = None
    exit_code: int | None = None
    cause: str | None = None
    log: list[int] | None = None
    ranks: list[Json] | None = None
    more: Json = field(default_factory=dict)  # metrics and GPU samples; for a failure, all of its evidence

    @property
    def ended(self) -> float | None:
        return None if self.wall is None else self.started + self.wall

    @property
    def succeeded(self) -> bool:
        return self.wall is not None and self.cause is None


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._start_over()
        self._reader.read()
        self.gates = work_out_skips(self.ledger)

    def _start_over(self) -> None:
        self.ledger = Ledger()
        self._ended: dict[int, list[Attempt]] = {}
        self.events: list[Json] = []  # about nodes, probes and coordinators
        self.sessions: list[float] = []
        self._reader = journal.Reader(self.folder, self._apply)

    def refresh(self) -> bool:
        """Whether anything is new."""
        before = self._reader.position
        if not self._reader.read():
            self._start_over()
            self._reader.read()
        if is_new := self._reader.position != before:
            self.gates = work_out_skips(self.ledger)
        return is_new

    def attempts(self, task: int) -> list[Attempt]:
        ended, assignment = self._ended.get(task, []), self.ledger.assigned.get(task)
        if assignment is None or assignment.started is None:
            return ended
        agent, number = assignment.agents[0], self.ledger.attempts[task]
        running = Attempt(task, number, agent.id, agent.node, assignment.size, len(self.sessions), assignment.started)
        if len(assignment.agents) > 1:
            running.ranks = [{"agent": member.id, "log": None} for member in assignment.agents]
        return [*ended, running]

    def node_of(self, agent: str) -> str:
        return (self.ledger.agents.get(agent) or self.ledger.departed[agent]).node

    def find(self, part: str) -> int:
        """The task with this id, or the only one whose id holds this text."""
        ledger = self.ledger
        if part in ledger.ids:
            return ledger.ids.index(part)
        found = [task for task, task_id in enumerate(ledger.ids) if part in task_id]
        found = [task for task in found if ledger.membership[task]] or found
        # seed=1 means that value, not seed=10 as well.
        whole = [task for task in found if part + "," in ledger.ids[task] or part + "]" in ledger.ids[task]]
        if len(found := whole or found) == 1:
            return found[0]
        if not found:
            raise OutlastError(f'No task\'s id holds "{part}". {did_you_mean(part, ledger.ids)}')
        raise OutlastError(f'"{part}" fits {some_of([ledger.ids[task] for task in found], 5)}. Give more of the id.')

    def logs(self, attempt: Attempt) -> list[Log]:
        """One for each of its nodes."""
        name = attempt_name(attempt.task, attempt.number)
        ranks = attempt.ranks or [{"agent": attempt.agent, "log": attempt.log}]
        return [
            Log(AgentFolder(self.folder.agent(r["agent"])), name, self.node_of(r["agent"]), r["log"]) for r in ranks
        ]

    def _apply(self, fact: Json) -> None:
        kind = fact["t"]
        if kind == "succeeded":
            self._add_successes(fact)
        elif kind == "failed":
            self._add_failure(fact)
        elif kind == "plan":
            self.sessions.append(fact["at"])
        elif kind == "refunded":
            for attempt in (attempt for task in fact["tasks"] for attempt in self._ended.get(task, ())):
                if attempt.node == fact["node"] and attempt.cause in BLAMABLE and attempt.session == len(self.sessions):
                    attempt.cause, attempt.more = "node_fault", attempt.more | {"refunded": True}
        if kind in ("node", "probe", "open", "injected", "gone", "up", "end", "plan"):
            self.events.append(fact)
        self.ledger.apply(fact)

    def _add_successes(self, fact: Json) -> None:
        node, session = self.node_of(fact["agent"]), len(self.sessions)
        for row in fact["rows"]:
            task = row[TASK]
            earlier = self._ended.setdefault(task, [])
            size = earlier.pop().size if fact.get("late") else self.ledger.assigned[task].size
            more = row[MORE] if len(row) > MORE else _NOTHING
            measured = row[STARTED], row[WALL], row[CPU], row[PEAK_MB], 0, None, row[LOG_AT : LOG_BYTES + 1]
            earlier.append(
                Attempt(task, row[ATTEMPT], fact["agent"], node, size, session, *measured, fact.get("ranks"), more)
            )

    def _add_failure(self, fact: Json) -> None:
        task = fact["task"]
        where = fact["agent"], fact["node"], self.ledger.assigned[task].size, len(self.sessions)
        measured = fact["started"], fact["wall"], fact.get("cpu"), fact.get("peak"), fact["exit"], fact["cause"]
        attempt = Attempt(task, fact["attempt"], *where, *measured, fact["log"], fact.get("ranks"), fact)
        self._ended.setdefault(task, []).append(attempt)


@dataclass
class Log:
    folder: AgentFolder
    name: str
    node: str
    place: list[int] | None  # None if the attempt is running, or its agent never said

    @property
    def path(self) -> str | None:
        """Of its own file, if it has one."""
        path = self.folder.log(self.name)
        return path if (self.place is None or self.place[0] == OWN_FILE) and os.path.exists(path) else None

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        is_packed = self.place is not None and self.place[0] != OWN_FILE
        offset, length = self.place if self.place and is_packed else (0, 1 << 62)
        try:
            with open(self.folder.packed_log if is_packed else self.folder.log(self.name), "rb") as file:
                file.seek(offset + start)
                while start < length and (data := file.read(min(1 << 16, length - start))):
                    start += len(data)
                    yield data
        except FileNotFoundError:  # it printed nothing
            return

    def tail(self, size: int = 16384) -> bytes:
        length = os.path.getsize(self.path) if self.path else self.place[1] if self.place else 0
        return b"".join(self.chunks(max(0, length - size)))[-size:]
