"""The agent's end of its conversation with whichever coordinator holds the lease."""

from __future__ import annotations

from ..base.backoff import WHEN_NOTHING_WAITS, WHEN_WORK_WAITS, Backoff
from ..base.clock import Clock
from ..base.io import bell, records
from ..base.io.records import Json
from ..base.io.spool import Spool
from ..protocol.codec import ProtocolError
from ..protocol.messages import FromAgent, Heartbeat, Setup, ToAgent, decode_to_agent
from .backlog import Backlog

_QUICKEST, _SLOWEST, _SLOWEST_WITH_A_BELL = 0.002, 2.0, 5.0  # between reads
# The folder is listed for a new coordinator's inbox at most this often, and about once in so many reads.
_LIST_EVERY, _READS_TO_A_LISTING = 0.5, 2.9
_RING_AFTER = 0.1  # of saying nothing, since the coordinator then polls less often


class Mailbox:
    """Reads the inbox and writes the outbox, and never raises. After a `misunderstanding` nothing more is obeyed."""

    def __init__(self, backlog: Backlog, setup: Setup, clock: Clock) -> None:
        self._backlog, self._folder, self._clock = backlog, backlog.folder, clock
        self._outbox = Spool(self._folder.outbox, is_durable=setup.in_job)
        self._lease = max(self._folder.latest_inbox(), setup.lease)
        self._inbox = records.Tail(self._folder.inbox(self._lease))
        self._run_id = setup.run_id
        self.bell = None if setup.in_job or setup.remote else bell.Bell(setup.run_id, self._folder.name)
        self._reads = Backoff(clock.monotonic(), _QUICKEST, _SLOWEST_WITH_A_BELL if self.bell else _SLOWEST)
        self._listed_at = self._told_at = 0.0
        self._was_rung = False
        self.misunderstanding: ProtocolError | None = None

    @property
    def next_read(self) -> float:
        return self._reads.due

    def send(self, message: FromAgent) -> None:
        self._outbox.add(records.encode(message.to_json()))
        self._backlog.write(self._outbox, is_urgent=True)
        if not isinstance(message, Heartbeat):
            told_before, self._told_at = self._told_at, self._clock.monotonic()
            if self._told_at - told_before > _RING_AFTER:
                self.expect_reply(self._told_at)

    def sync(self) -> None:
        self._backlog.write(self._outbox, Spool.sync, is_urgent=True)

    def expect_reply(self, now: float) -> None:
        self._reads.reset(now)
        if self.bell:
            bell.ring(self._run_id, bell.COORDINATOR)

    def answer_the_bell(self, now: float) -> None:
        if self.bell:
            self.bell.silence()
        self._reads.due, self._was_rung = now, True

    def receive(self, is_idle: bool) -> list[ToAgent]:
        now = self._clock.monotonic()
        lines = [] if self.misunderstanding else self._read(now)
        if lines:
            self._reads.reset(now)
        self._reads.polled(now, WHEN_WORK_WAITS if is_idle else WHEN_NOTHING_WAITS)
        try:
            return [decode_to_agent(data) for data in lines]
        except ProtocolError as error:
            self.misunderstanding = error
            return []

    def _read(self, now: float) -> list[Json]:
        lines = self._inbox.read_all()
        is_unexplained, self._was_rung = self._was_rung and not lines, False
        if is_unexplained or now >= self._listed_at + self._listing_pause(now):
            self._listed_at = now
            if (lease := self._folder.latest_inbox()) > self._lease:
                self._lease, self._inbox = lease, records.Tail(self._folder.inbox(lease))
                lines = self._inbox.read_all()
        if self._inbox.error:
            self._backlog.note_error(self._inbox.error)
        return [] if lines and self._backlog.is_run_gone(now) else lines

    def _listing_pause(self, now: float) -> float:
        return max(_LIST_EVERY, self._reads.pause(now, WHEN_NOTHING_WAITS) * _READS_TO_A_LISTING)
