"""The agent's end of its conversation with whichever coordinator holds the lease."""

from __future__ import annotations

import time

from ..base import records
from ..base.records import Json
from .layout import AgentFolder

_QUICKEST, _SLOWEST = 0.002, 0.2


class Mailbox:
    def __init__(self, folder: AgentFolder) -> None:
        self._folder = folder
        self._outbox = records.Appender(folder.outbox)
        self.lease = folder.latest_inbox()
        self._inbox = records.Tail(folder.inbox(self.lease))
        self._interval = _QUICKEST
        self.next_read = self._next_listing = 0.0
        self.error: OSError | None = None

    def send(self, message: Json) -> None:
        self.send_line(records.encode(message))

    def send_line(self, line: bytes) -> None:
        try:
            self._outbox.append(line)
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

    def receive(self) -> list[Json]:
        now = time.monotonic()
        if now >= self._next_listing:
            self._next_listing = now + 0.5
            if (lease := self._folder.latest_inbox()) > self.lease:
                self.lease, self._inbox = lease, records.Tail(self._folder.inbox(lease))
        messages = self._inbox.read_all()
        self._interval = min(self._interval * 1.25, _SLOWEST)
        self.next_read = now + self._interval
        return messages
