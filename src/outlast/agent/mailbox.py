"""The agent's end of its conversation with whichever coordinator holds the lease."""

from __future__ import annotations

import time

from ..base import records
from ..protocol.codec import ProtocolError
from ..protocol.messages import FromAgent, ToAgent, decode_to_agent
from ..protocol.paths import AgentFolder

_QUICKEST, _SLOWEST, _BACKOFF = 0.002, 0.2, 1.25  # between reads
_LIST_EVERY = 0.5  # for the inbox of a new coordinator


class Mailbox:
    """Never raises. Trouble shows in `error` and `misunderstanding`, and after the latter nothing more is obeyed."""

    def __init__(self, folder: AgentFolder) -> None:
        self._folder = folder
        self._outbox = records.Appender(folder.outbox)
        self._lease = folder.latest_inbox()
        self._inbox = records.Tail(folder.inbox(self._lease))
        self._interval = _QUICKEST
        self.next_read = self._next_listing = 0.0
        self.error: OSError | None = None
        self.misunderstanding: ProtocolError | None = None

    def send(self, message: FromAgent) -> None:
        try:
            self._outbox.append(records.encode(message.to_json()))
        except OSError as error:  # what was not written goes out with the next message
            self.error = error

    def sync(self) -> None:
        try:
            self._outbox.sync()
        except OSError as error:
            self.error = error

    def expect_reply(self, now: float) -> None:
        self._interval = _QUICKEST
        self.next_read = min(self.next_read, now + _QUICKEST)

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
        try:
            return [decode_to_agent(data) for data in self._inbox.read_all()]
        except ProtocolError as error:
            self.misunderstanding = error
            return []
