"""The coordinator's end of the agents' mailboxes."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base import bell, records
from ..base.clock import Clock
from ..base.spool import Spool
from ..core.entities import AgentState
from ..core.events import Heard
from ..protocol.folder import RunFolder
from ..protocol.messages import ToAgent, decode_from_agent
from ..protocol.paths import AgentFolder

SECONDS_PER_UNSTARTED = 0.001  # a thousand jobs in the queue are looked at once a second


@dataclass
class Channel:
    """One agent's two files, and what it has been sent under this lease."""

    agent: AgentState
    folder: AgentFolder
    outbox: records.Tail
    inbox: Spool
    exists: bool = False
    revisions: dict[str, tuple[int, str]] = field(default_factory=dict)  # of the stages that it knows
    files: set[str] = field(default_factory=set)


class AgentChannels:
    """Messages wait here until `flush`, which the coordinator calls only once the journal has what led to them."""

    def __init__(self, folder: RunFolder, lease: int, clock: Clock) -> None:
        self._folder, self._lease, self._clock = folder, lease, clock
        self._channels: dict[str, Channel] = {}
        self._to_flush: dict[str, Channel] = {}
        self._next_look_at_unstarted = 0.0

    @property
    def has_unsent(self) -> bool:
        return bool(self._to_flush)

    def open(self, agent: AgentState) -> None:
        folder = self._folder.agent(agent.id)
        inbox = Spool(folder.inbox(self._lease), is_durable=True, mode=0o600)  # it may hold the arguments of calls
        self._channels[agent.id] = Channel(agent, folder, records.Tail(folder.outbox, agent.cursor), inbox)

    def follow_folder(self) -> None:
        """After the run folder has been pointed elsewhere."""
        for name, channel in self._channels.items():
            channel.folder = self._folder.agent(name)
            channel.outbox.path, channel.inbox.path = channel.folder.outbox, channel.folder.inbox(self._lease)

    def get(self, agent: AgentState) -> Channel | None:
        return self._channels.get(agent.id)

    def discard(self, agent: AgentState) -> None:
        self._to_flush.pop(agent.id, None)
        if channel := self._channels.pop(agent.id, None):
            shutil.rmtree(channel.folder.path, ignore_errors=True)

    def send(self, agent: AgentState, message: ToAgent) -> None:
        if channel := self._channels.get(agent.id):
            self._to_flush[agent.id] = channel
            channel.inbox.add(records.encode(message.to_json()))

    def flush(self) -> None:
        """After an error, call it again."""
        for name, channel in list(self._to_flush.items()):
            if not channel.exists:
                self._create(channel)
            channel.inbox.close()
            bell.ring(self._folder.id, name)
            del self._to_flush[name]

    def receive(self, from_everyone: bool) -> Iterator[Heard]:
        """The mail of every agent that has started. That of the others only now and then, unless `from_everyone`."""
        now = self._clock.monotonic()
        if from_everyone or now >= self._next_look_at_unstarted:
            from_everyone, self._next_look_at_unstarted = True, now + len(self._channels) * SECONDS_PER_UNSTARTED
        for name, channel in list(self._channels.items()):
            if channel.agent.is_dead:
                del self._channels[name]
            elif (from_everyone or channel.agent.heard_at is not None) and (lines := channel.outbox.read_all()):
                yield Heard(name, list(map(decode_from_agent, lines)), channel.outbox.offset)

    @staticmethod
    def _create(channel: Channel) -> None:
        """Before the agent is started, so that neither side ever looks for a file that is not there yet."""
        with contextlib.suppress(FileExistsError):  # and never the run folder itself, which may have been deleted
            os.mkdir(channel.folder.path, 0o755)
        for path in (channel.folder.outbox, channel.folder.console):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644))
        channel.exists = True
