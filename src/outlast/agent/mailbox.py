"""The agent's end of its conversation with whichever coordinator holds the lease."""

from __future__ import annotations

import time

from ..base import bell, records
from ..base.spool import Spool
from ..protocol.codec import ProtocolError
from ..protocol.messages import FromAgent, Setup, ToAgent, decode_to_agent
from .backlog import Backlog

_QUICKEST, _SLOWEST, _BACKOFF = 0.002, 0.2, 1.25  # between reads
_LIST_EVERY = 0.5  # for the inbox of a new coordinator


class Mailbox:
    """Never raises. After a `misunderstanding` nothing more is obeyed."""

    def __init__(self, backlog: Backlog, setup: Setup) -> None:
        self._backlog, self._folder = backlog, backlog.folder
        self._outbox = Spool(self._folder.outbox, is_durable=setup.in_job)
        self._lease = max(self._folder.latest_inbox(), setup.lease)
        self._inbox = records.Tail(self._folder.inbox(self._lease))
        self._interval = _QUICKEST
        self._run_id = setup.run_id
        self.bell = None if setup.in_job or setup.remote else bell.Bell(setup.run_id, self._folder.name)
        self.edition = setup.edition  # the coordinator's
        self.next_read = self._next_listing = 0.0
        self.misunderstanding: ProtocolError | None = None

    def send(self, message: FromAgent) -> None:
        self._outbox.add(records.encode(message.to_json()))
        self._backlog.write(self._outbox, is_urgent=True)

    def send_if_known(self, message: FromAgent) -> None:
        """For one that a coordinator of an earlier edition could not read."""
        if self.edition:
            self.send(message)

    def sync(self) -> None:
        self._backlog.write(self._outbox, Spool.sync, is_urgent=True)

    def expect_reply(self, now: float) -> None:
        self._interval = _QUICKEST
        self.next_read = min(self.next_read, now + _QUICKEST)
        if self.bell:
            bell.ring(self._run_id, bell.COORDINATOR)

    def receive(self) -> list[ToAgent]:
        now = time.monotonic()
        self._interval = min(self._interval * _BACKOFF, _SLOWEST)
        self.next_read = now + self._interval
        if self.misunderstanding:
            return []
        if now >= self._next_listing:
            self._next_listing = now + _LIST_EVERY
            if (lease := self._folder.latest_inbox()) > self._lease:
                self._lease, self._inbox = lease, records.Tail(self._folder.inbox(lease))
        lines = self._inbox.read_all()
        if self._inbox.error:
            self._backlog.suffer(self._inbox.error)
        try:
            return [decode_to_agent(data) for data in lines]
        except ProtocolError as error:
            self.misunderstanding = error
            return []
