"""Tells the coordinator of successes and starts, many to a message, and of what those attempts are made from."""

from __future__ import annotations

from ...protocol import messages
from ...protocol.outcomes import Success
from ...protocol.provenance import Manifest, TaskManifests
from ..attempts.attempt import Attempt
from ..attempts.capture import Logs
from ..mailbox import Mailbox

GATHER_FOR = 0.005  # since a message would cost more than a tiny call or task does


class ProgressReport:
    """What has yet to be told."""

    def __init__(self, mailbox: Mailbox, logs: Logs) -> None:
        self._mailbox, self._logs = mailbox, logs
        self._sent_at = 0.0
        self._known: set[str] = set()  # the ids of the manifests that have been sent, or are about to be
        self._manifests: list[Manifest] = []
        self._made_from: list[TaskManifests] = []
        self.successes: list[Success] = []
        self._starts: list[messages.TaskStart] = []
        self._devices: list[messages.TaskDevices] = []

    def add_start(self, task: int, at: float, gpus: list[str] | None = None) -> None:
        self._starts.append(messages.TaskStart(task, at))
        if gpus:
            self._devices.append(messages.TaskDevices(task, gpus))

    def ids_of(self, manifests: list[Manifest]) -> list[str]:
        """Those that are new go out with the next message."""
        for manifest in manifests:
            if manifest.id not in self._known:
                self._known.add(manifest.id)
                self._manifests.append(manifest)
        return [manifest.id for manifest in manifests]

    def announce(self, attempt: Attempt) -> None:
        """What a running attempt is made from so far. If its node is lost, that is all the record its progress has."""
        if attempt.sources and (ids := self.ids_of(attempt.manifests)) and ids != attempt.announced:
            attempt.announced = ids
            self._made_from.append(TaskManifests(attempt.work.task, ids))

    def send(self, now: float, may_wait: bool = False) -> bool:
        """Returns whether a message went out. With `may_wait`, none does just after the last."""
        has_news = self.successes or self._starts or self._manifests or self._made_from
        if not has_news or (may_wait and now < self._sent_at + GATHER_FOR):
            return False
        self._logs.flush()  # before what points into it
        self._mailbox.send(
            messages.Progress(self.successes, self._starts, self._devices, self._manifests, self._made_from)
        )
        self.successes, self._starts, self._devices, self._sent_at = [], [], [], now
        self._manifests, self._made_from = [], []
        return True
