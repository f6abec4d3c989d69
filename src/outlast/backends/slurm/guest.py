"""A coordinator that lives inside one of the run's own jobs, because the login node's has died.

It keeps a successor queued behind that job, and moves out when the job has no other reason to hold its node.
"""

from __future__ import annotations

import os
import time

from ..base import Backend, HandOver
from . import client, commands
from .successor import Successor

LEAST_STAY = 30.0  # after its own agent has left, while others work


class Guest:
    def __init__(self, backend: Backend, successor: Successor, host: str) -> None:
        self._backend, self._successor, self._ledger = backend, successor, backend.ledger
        self.job = host.partition("+")[0]
        # An array's last element has the array's own id, and that would name all of its elements.
        element = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        self._job_id = "_".join(filter(None, element)) or os.environ.get("SLURM_JOB_ID", "")
        self._anchor = self._job_id  # the job that the successor follows
        self._alone_since: float | None = None
        successor.follow(self._anchor)

    @property
    def _is_alone(self) -> bool:
        return not any(agent.job == self.job for agent in self._ledger.agents.values())

    def watch(self, may_leave: bool) -> None:
        if self._ledger.ending or not self._is_alone:
            return
        self._alone_since = self._alone_since or time.monotonic()
        alone_for, agents = time.monotonic() - self._alone_since, self._ledger.agents.values()
        others = sorted((a for a in agents if "id" in self._ledger.jobs[a.job]), key=lambda agent: not agent.tasks)
        is_moving = may_leave and bool(others) and alone_for > (LEAST_STAY if others[0].tasks else 3)
        if not is_moving:
            self._anchor = self._job_id
        elif self._anchor == self._job_id:
            self._anchor = self._ledger.jobs[others[0].job]["id"]
        self._successor.follow(self._anchor)
        if is_moving and not (self._successor.has_plans or self._successor.is_busy):
            raise HandOver

    def leave(self) -> None:
        """A successor behind this job would only move in again; and a wide job that has lost a node never ends."""
        prefix = commands.job_prefix(self._backend.context.folder.id)
        if self._ledger.ending or self._is_alone:
            for token in self._successor.tokens_behind(self._job_id):
                client.call(["scancel", f"--user={os.getuid()}", f"--name={prefix}{token}"])
            client.call(commands.scancel([self._job_id], None))
