"""A coordinator that lives inside one of the run's own jobs, because the login node's has died.

It keeps one successor queued behind that job, and moves out when the job has no other reason to hold its node.
"""

from __future__ import annotations

import os
import sys
import time

from ...base.background import Background
from ...core.model import Capacity
from ..base import Backend, HandOver
from . import client, commands, replies
from .cluster import Cluster

LEAST_STAY = 30.0  # after its own agent has left, while others work
RETRY_SECONDS = 30.0


class Guest:
    def __init__(self, backend: Backend, cluster: Cluster, host: str) -> None:
        self._backend, self._cluster, self._ledger = backend, cluster, backend.ledger
        self._job = host.partition("+")[0]
        # An array's last element has the array's own id, and that would name all of its elements.
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        self.job_id = "_".join(filter(None, element)) or os.environ.get("SLURM_JOB_ID", "")
        self._anchor: str | None = self.job_id  # the job that a successor should follow
        self._successor: tuple[str, str] | None = None  # its token, and the job that it follows
        self._submitting: Background[client.Reply] | None = None
        self._behind_own_job: list[str] = []
        self._not_before = 0.0
        self._alone_since: float | None = None

    def spares(self, key: str) -> bool:
        return key == self._job or (not self._ledger.ending and key == (self._successor or ("",))[0])

    @property
    def is_busy(self) -> bool:
        return self._submitting is not None

    @property
    def is_alone(self) -> bool:
        return not any(agent.job == self._job for agent in self._ledger.agents.values())

    @property
    def has_plans(self) -> bool:
        is_covered = self._successor and self._successor[1] == self._anchor
        return not (is_covered or self._submitting or self._ledger.ending) and time.monotonic() >= self._not_before

    def act(self) -> None:
        if not (self.has_plans and self._anchor):
            return
        folder, spec = self._backend.context.folder, self._ledger.plan.stages[0]
        token = f"next{self._backend.new_token()}"
        seconds = min(self._cluster.longest(spec, spec.resources), 86400)
        request = commands.Request("", Capacity(1, 0, 0), seconds, self._cluster.options(spec))
        log = folder.coordinator_log.replace("%", "%%")
        argv = [
            *commands.sbatch(request, commands.job_prefix(folder.id) + token, log),
            f"--dependency=afterany:{self._anchor}",
        ]
        script = commands.successor_script(sys.executable, folder.path, token)
        self._successor = token, self._anchor
        if self._anchor == self.job_id:
            self._behind_own_job.append(token)
        self._submitting = Background(lambda: client.call(argv, script), self._backend.context.wake)

    def watch(self, may_leave: bool) -> None:
        if self._submitting and self._submitting.is_done:
            reply, self._submitting = self._submitting.result(), None
            if reply.code and replies.kind_of_error(reply.err) != replies.MAYBE_SUBMITTED:
                self._successor, self._not_before = None, time.monotonic() + RETRY_SECONDS
        agents = self._ledger.agents.values()
        if self._ledger.ending or not self.is_alone:
            return
        self._alone_since = self._alone_since or time.monotonic()
        others = sorted((a for a in agents if "id" in self._ledger.jobs[a.job]), key=lambda agent: not agent.tasks)
        is_time = bool(others) and (not others[0].tasks or time.monotonic() - self._alone_since > LEAST_STAY)
        if not (may_leave and is_time) or time.monotonic() - self._alone_since < 3:
            self._anchor = self.job_id
            return
        if self._anchor == self.job_id:
            self._anchor = self._ledger.jobs[others[0].job]["id"]
        if not (self.has_plans or self._submitting):
            raise HandOver

    def leave(self) -> None:
        """A successor behind this job would only move in again; and a wide job that has lost a node never ends."""
        prefix = commands.job_prefix(self._backend.context.folder.id)
        if self._ledger.ending or self.is_alone:
            for token in self._behind_own_job:
                client.call(["scancel", f"--user={os.getuid()}", f"--name={prefix}{token}"])
            client.call(commands.scancel([self.job_id], None))
