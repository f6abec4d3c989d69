"""The coordinator's end of the agents' mailboxes."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base import records
from ..base.clock import Clock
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
    exists: bool = False
    unsent: list[bytes] = field(default_factory=list)
    revisions: dict[str, int] = field(default_factory=dict)  # of the stages that it knows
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
        self._channels[agent.id] = Channel(agent, folder, records.Tail(folder.outbox, agent.cursor))

    def get(self, agent: AgentState) -> Channel | None:
        return self._channels.get(agent.id)

    def discard(self, agent: AgentState) -> None:
        self._to_flush.pop(agent.id, None)
        if channel := self._channels.pop(agent.id, None):
            shutil.rmtree(channel.folder.path, ignore_errors=True)

    def send(self, agent: AgentState, message: ToAgent) -> None:
        if channel := self._channels.get(agent.id):
            self._to_flush[agent.id] = channel
            channel.unsent.append(records.encode(message.to_json()))

    def flush(self) -> None:
        while self._to_flush:
            _, channel = self._to_flush.popitem()
            data, channel.unsent = b"".join(channel.unsent), []
            if not channel.exists:
                self._create(channel)
            # Closing is what makes a network filesystem pass the bytes on.
            with contextlib.closing(records.Appender(channel.folder.inbox(self._lease))) as inbox:
                inbox.append(data)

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
        records.make_folders(channel.folder.path)
        for path in (channel.folder.outbox, channel.folder.console):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644))
        channel.exists = True
