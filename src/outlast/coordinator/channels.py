"""The coordinator's end of the agents' mailboxes."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..base.backoff import WHEN_NOTHING_WAITS, WHEN_WORK_WAITS, Backoff
from ..base.clock import Clock
from ..base.io import bell, records
from ..base.io.spool import Spool
from ..core.events import Heard
from ..core.state.records import AgentState
from ..protocol.messages import FromAgent, Heartbeat, ToAgent, decode_from_agent
from ..rundir.folder import RunFolder
from ..rundir.paths import AgentFolder
from .pacing import EXPECTED_WITHIN

SECONDS_PER_UNSTARTED, SLOWEST_WHILE_UNSTARTED = 0.005, 10.0  # so the whole queue costs 200 looks a second
BEATS_BETWEEN_POLLS, BEATS_AFTER_A_MISS = 1.25, 0.5  # at most


@dataclass
class Channel:
    """One agent's two files, and what it has been sent under this lease."""

    agent: AgentState
    folder: AgentFolder
    outbox: records.Tail
    inbox: Spool
    polls: Backoff
    exists: bool = False
    revisions: dict[str, tuple[int, str]] = field(default_factory=dict)  # of the stages that it knows
    files: set[str] = field(default_factory=set)


class AgentChannels:
    """Messages wait here until `flush`, which the coordinator calls only once the journal has what led to them."""

    def __init__(self, folder: RunFolder, lease: int, clock: Clock, beat: float) -> None:
        self._folder, self._lease, self._clock = folder, lease, clock
        self._beat = beat
        self._channels: dict[str, Channel] = {}
        self._to_flush: dict[str, Channel] = {}
        self.has_met_an_error = False  # at the last poll

    @property
    def has_unsent(self) -> bool:
        return bool(self._to_flush)

    def open(self, agent: AgentState) -> None:
        folder = self._folder.agent(agent.id)
        inbox = Spool(folder.inbox(self._lease), is_durable=True, mode=0o600)  # it may hold the arguments of calls
        polls = Backoff(self._clock.monotonic(), 0, self._beat * BEATS_BETWEEN_POLLS)
        self._channels[agent.id] = Channel(agent, folder, records.Tail(folder.outbox, agent.cursor), inbox, polls)

    def follow_folder(self) -> None:
        """After the run folder has been pointed elsewhere."""
        for name, channel in self._channels.items():
            channel.folder = self._folder.agent(name)
            channel.inbox.path = channel.folder.inbox(self._lease)
            # What was read last may have been another run's.
            channel.outbox = records.Tail(channel.folder.outbox, channel.agent.cursor)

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

    def flush(self, on_sent: Callable[[str], None]) -> None:
        """After an error, call it again."""
        for name, channel in list(self._to_flush.items()):
            if not channel.exists:
                self._create(channel)
            channel.inbox.close()
            bell.ring(self._folder.id, name)
            channel.polls.reset(self._clock.monotonic())
            on_sent(name)
            del self._to_flush[name]

    def receive(self, from_everyone: bool, is_work_waiting: bool) -> Iterator[Heard]:
        """The mail of those that are due for a poll, which an agent is the more seldom the longer it has been quiet."""
        now = self._clock.monotonic()
        self.has_met_an_error = False
        for name, channel in list(self._channels.items()):
            if channel.agent.is_dead:
                del self._channels[name]
            elif from_everyone or now >= channel.polls.due:
                mail = list(map(decode_from_agent, channel.outbox.read_all()))
                self.has_met_an_error |= channel.exists and channel.outbox.error is not None
                self._plan_next_poll(channel, mail, now, is_work_waiting)
                if mail:
                    yield Heard(name, mail, channel.outbox.offset)

    def _plan_next_poll(self, channel: Channel, mail: list[FromAgent], now: float, is_work_waiting: bool) -> None:
        polls = channel.polls
        if not all(isinstance(message, Heartbeat) for message in mail):
            polls.reset(now)
        polls.polled(now, WHEN_WORK_WAITS if is_work_waiting else WHEN_NOTHING_WAITS)
        if channel.agent.heard_at is None and not mail:
            soonest = now + min(len(self._channels) * SECONDS_PER_UNSTARTED, SLOWEST_WHILE_UNSTARTED)
            polls.due = soonest if polls.quiet_for(now) < EXPECTED_WITHIN else max(soonest, polls.due)
        elif not mail:  # its next heartbeat is near, and must not seem late
            polls.due = min(polls.due, now + self._beat * BEATS_AFTER_A_MISS)

    @staticmethod
    def _create(channel: Channel) -> None:
        """Before the agent is started, so that neither side ever looks for a file that is not there yet."""
        with contextlib.suppress(FileExistsError):  # and never the run folder itself, which may have been deleted
            os.mkdir(channel.folder.path, 0o755)
        for path in (channel.folder.outbox, channel.folder.console):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644))
        channel.exists = True
