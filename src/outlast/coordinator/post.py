"""The coordinator's end of the agents' mailboxes."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..base import records
from ..base.errors import is_disk_full
from ..base.records import Json
from ..core.engine import Engine
from ..core.state import TASK, Agent
from ..protocol.paths import AgentFolder
from ..store.folder import RunFolder


@dataclass
class Line:
    agent: Agent
    folder: AgentFolder
    tail: records.Tail
    heard_at: float | None  # on our own monotonic clock; None until it has started
    node: str = ""
    unsent: list[bytes] = field(default_factory=list)
    has: set[str] = field(default_factory=set)  # stages and files that it has been sent


class Post:
    def __init__(self, folder: RunFolder, lease: int, engine: Engine, setup_for: Callable[[Agent], Json]) -> None:
        self._folder = folder
        self._engine = engine
        self._setup_for = setup_for
        self._to_flush: dict[str, Line] = {}
        self._next_look_at_ordered = 0.0
        self.lease = lease
        self.lines: dict[str, Line] = {}
        self.disk_trouble: str | None = None

    def open(self, agent: Agent) -> Line:
        """Before the agent is started, so that neither side ever looks for a file that is not there yet."""
        if agent.id not in self.lines:
            folder = AgentFolder(self._folder.agent(agent.id))
            heard_at = None if agent.up_at is None else time.monotonic()
            self.lines[agent.id] = Line(agent, folder, records.Tail(folder.outbox, agent.cursor), heard_at)
            self.send(agent, {"t": "setup", "lease": self.lease, **self._setup_for(agent)})
        return self.lines[agent.id]

    def send(self, agent: Agent, message: Json) -> None:
        self._to_flush[agent.id] = line = self.open(agent)
        line.unsent.append(records.encode(message))

    @property
    def has_unsent(self) -> bool:
        return bool(self._to_flush)

    def flush(self) -> None:
        while self._to_flush:
            _, line = self._to_flush.popitem()
            data, line.unsent = b"".join(line.unsent), []
            if "folder" not in line.has:
                line.has.add("folder")
                records.make_folders(line.folder.path)
                for path in (line.folder.outbox, line.folder.console):
                    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644))
            # Closing is what makes a network filesystem pass the bytes on.
            with contextlib.closing(records.Appender(line.folder.inbox(self.lease))) as inbox:
                inbox.append(data)

    def silence(self, agent: Agent) -> float | None:
        heard_at = self.lines[agent.id].heard_at if agent.id in self.lines else None
        return None if heard_at is None else time.monotonic() - heard_at

    def make_up_for_pause(self, seconds: float) -> None:
        for line in self.lines.values():
            line.heard_at = line.heard_at and line.heard_at + seconds

    def read_all(self, now: float) -> bool:
        """Whether there was any news beyond heartbeats."""
        started = time.monotonic()
        with_ordered = started >= self._next_look_at_ordered
        news = False
        for name, line in list(self.lines.items()):
            if line.agent.gone and line.agent.gone["dead"]:
                del self.lines[name]
            elif with_ordered or line.heard_at is not None:
                news |= self.read(line.agent, now)
        if with_ordered:
            self._next_look_at_ordered = started + len(self.lines) * 0.001
        return news

    def read(self, agent: Agent, now: float) -> bool:
        line = self.lines.get(agent.id)
        if line is None or not (messages := line.tail.read_all()):
            return False
        line.heard_at = time.monotonic()
        work: list[Json] = []
        for message in messages:
            if message["t"] == "work":
                work.append(message)
            elif message["t"] == "beat":
                line.node = message["node"]
            else:
                self._take_work(agent, work, now)
                work = []
                self._take(agent, message, now)
        self._take_work(agent, work, now)
        if news := any(message["t"] != "beat" for message in messages):
            self._engine.record({"t": "cursor", "agent": agent.id, "offset": line.tail.offset})
        return news

    def _take_work(self, agent: Agent, messages: list[Json], now: float) -> None:
        rows: list[list[Any]] = [row for message in messages for row in message["succeeded"]]
        finished = {row[TASK] for row in rows}
        starts: Iterable[Any] = (start for message in messages for start in message["started"])
        self._engine.started(agent, (start for start in starts if start[0] not in finished))
        self._engine.succeeded(agent, rows, now)

    def _take(self, agent: Agent, message: Json, now: float) -> None:
        engine, kind = self._engine, message["t"]
        if kind == "ended":
            result = message["result"]
            if "No space left on device" in result.get("line", "") and self._is_disk_full():
                self.disk_trouble = os.strerror(errno.ENOSPC)
                result = {**result, "cause": "cancelled", "why": "the disk was full", "hint": None}
            engine.ended(agent, message["task"], message["attempt"], result, now)
        elif kind == "bye":
            engine.agent_gone(agent, message["cause"], message["why"], now)
            engine.agent_dead(agent)
        elif agent.gone:
            return
        elif kind == "hello":
            engine.agent_up(agent, message, now)
        elif kind == "in_step" and message["lease"] == self.lease:
            engine.agent_in_step(agent, message["holds"], now)
        elif kind == "returned":
            engine.returned(agent, message["tasks"], now)
        elif kind == "leaving":
            agent.leaving = message
        elif kind == "unfit":
            engine.blame.set_aside(message["node"], message["why"], now)
            agent.leaving = {"cause": "node_fault", "why": message["why"]}
            if agent.up_at is None:
                engine.agent_gone(agent, "node_fault", message["why"], now)
        elif kind == "warning":
            engine.note(message["text"])
        elif kind == "cannot_write" and message["is_full"]:
            self.disk_trouble = f"{message['why']}, on {agent.node}"
        elif kind == "injected":
            engine.record({**message, "agent": agent.id, "at": now})

    def _is_disk_full(self) -> bool:
        path = os.path.join(self._folder.path, ".probe")
        try:
            records.replace_file(path, bytes(65536))
            os.unlink(path)
        except OSError as error:
            return is_disk_full(error)
        return False
