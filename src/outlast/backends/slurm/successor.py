"""A job kept in the queue only to take over if this coordinator dies."""

from __future__ import annotations

import math
import sys
import time

from ...base.background import Background
from ...protocol.resources import Capacity
from ..base import Backend
from . import client, commands, replies
from .cluster import Cluster
from .queue import Queue

RETRY_SECONDS = 30.0
ALONE_SECONDS = 2.0  # a shorter gap between jobs is not worth one more


class Successor:
    def __init__(self, backend: Backend, cluster: Cluster) -> None:
        self._backend, self._cluster, self._ledger = backend, cluster, backend.ledger
        self._wanted: str | None = None  # the sbatch option that says when it should start
        self._token: str | None = None
        self._submitting: Background[client.Reply] | None = None
        self._queued_at = self._not_before = 0.0
        self._alone_since: float | None = None
        self._asked: dict[str, str] = {}  # that option, by token

    def follow(self, job_id: str) -> None:
        self._want(_after(job_id) if job_id else None)

    def tokens_behind(self, job_id: str) -> list[str]:
        return [token for token, when in self._asked.items() if when == _after(job_id)]

    def stand_by(self, is_alone: bool) -> None:
        """For the login node, while the run has no other job. Each is replaced before its time comes."""
        clock, patience = time.monotonic(), self._backend.site.lost_after
        self._alone_since = (self._alone_since or clock) if is_alone else None
        is_needed = clock - (self._alone_since or clock) > ALONE_SECONDS
        self._want(f"--begin=now+{math.ceil(2 * patience)}" if is_needed else None)
        if not self._submitting and clock - self._queued_at > patience:
            self._token = None

    def _want(self, when: str | None) -> None:
        if when != self._wanted:
            self._wanted, self._token = when, None

    def spares(self, key: str) -> bool:
        return key == self._token and not self._ledger.ending

    @property
    def is_busy(self) -> bool:
        return self._submitting is not None

    @property
    def has_plans(self) -> bool:
        is_due = self._wanted is not None and self._token is None and time.monotonic() >= self._not_before
        return is_due and not (self._submitting or self._ledger.ending)

    def act(self) -> None:
        if not (self.has_plans and self._wanted):
            return
        folder, spec = self._backend.context.folder, self._ledger.plan.stages[0]
        self._token = token = f"next{self._backend.new_token()}"
        self._asked[token] = self._wanted
        seconds = min(self._cluster.longest(spec, spec.resources), 86400)
        request = commands.Request("", Capacity(1, 0, 0), seconds, self._cluster.options(spec))
        log = folder.coordinator_log.replace("%", "%%")
        argv = [*commands.sbatch(request, commands.job_prefix(folder.id) + token, log), self._wanted]
        script = commands.successor_script(sys.executable, folder.path, token)
        self._submitting = Background(lambda: client.call(argv, script), self._backend.context.wake)

    def watch(self, queue: Queue) -> None:
        if self._submitting and self._submitting.is_done:
            reply, self._submitting = self._submitting.result(), None
            self._queued_at = time.monotonic()
            if reply.code and replies.kind_of_error(reply.err) != replies.MAYBE_SUBMITTED:
                self._token, self._not_before = None, time.monotonic() + RETRY_SECONDS
        elif self._token and not self._submitting and queue.rows_as_of > self._queued_at:
            row = queue.rows.get(self._token)
            if row is None or row.state in replies.ENDED_STATES:  # a controller that crashes can forget a job
                self._token = None


def _after(job_id: str) -> str:
    return f"--dependency=afterany:{job_id}"
