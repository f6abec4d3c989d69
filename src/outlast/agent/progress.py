"""Tells the coordinator of successes and starts, many to a message."""

from __future__ import annotations

from ..protocol import messages
from ..protocol.outcomes import Success
from .attempt import Attempt
from .mailbox import Mailbox

GATHER_FOR = 0.005  # since a message would cost more than a tiny call does


class ProgressReport:
    """What has yet to be told."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._sent_at = 0.0
        self.successes: list[Success] = []
        self.started: list[Attempt] = []

    def send(self, now: float, may_wait: bool) -> bool:
        """Returns whether a message went out. With `may_wait`, none does just after the last."""
        if not (self.successes or self.started) or (may_wait and now < self._sent_at + GATHER_FOR):
            return False
        starts = [messages.TaskStart(each.work.task, each.start_time) for each in self.started if each.ended_at is None]
        devices = [messages.TaskDevices(each.work.task, each.gpus) for each in self.started if each.gpus]
        self._mailbox.send(messages.Progress(self.successes, starts, devices))
        self.successes, self.started, self._sent_at = [], [], now
        return True
