"""Polling the scheduler's queue: one call at a time, and less often while it does not answer."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection
from concurrent.futures import Future

from ...base.backoff import exponential
from ...protocol.backend import JobEnd, JobPhase, JobRef, JobStatus, QueueSeen, QueueUnavailable
from ...rundir.folder import RunFolder
from ..gateway import Context
from .scheduler import EndedJob, Scheduler, by_key, key_of

SLOWEST = 30.0  # seconds between polls
SLOWEST_WHEN_URGENT = 10.0


class QueuePoller:
    """Keeps the latest answer. `every`, `is_urgent` and `within` say when the next poll is due."""

    def __init__(self, scheduler: Scheduler, context: Context) -> None:
        self._scheduler, self._context, self._clock = scheduler, context, context.clock
        self._polling: Future[QueueSeen | QueueUnavailable] | None = None
        self._began = self._polled_at = self._clock.monotonic()
        self._has_polled = False
        self._failures = 0
        self._missed: set[str] = set()  # the wanted jobs that the last poll did not find
        self.every = SLOWEST
        self.is_urgent = False
        self.within: float | None = None  # of the last poll, while the scheduler answers
        self.jobs: dict[str, JobStatus] = {}
        self.jobs_as_of = -math.inf  # when the poll began that found them
        self.error: QueueUnavailable | None = None

    def is_due(self) -> bool:
        if self._polling or (self.error and self.error.is_for_good):
            return False
        is_pressing = self.is_urgent or self.within is not None
        if is_pressing and not self._has_polled:
            return True
        if self.within is not None and not self._failures:
            pause = self.within
        elif is_pressing:
            pause = exponential(1, self._failures, SLOWEST_WHEN_URGENT)
        else:
            pause = min(self.every * (1 + self._failures), SLOWEST)
        return self._clock.monotonic() - self._polled_at > pause

    def poll(self, wanted: dict[str, JobRef], clusters: frozenset[str | None]) -> None:
        self.is_urgent, self._began = False, self._clock.monotonic()
        self._polling = self._context.workers.start(functools.partial(self._ask, wanted, clusters))

    def take(self) -> QueueSeen | QueueUnavailable | None:
        """The answer, once, when it has come."""
        if not (self._polling and self._polling.done()):
            return None
        polling, self._polling = self._polling, None  # first, so that an error is raised only once
        answer = polling.result()
        self._polled_at, self._has_polled = self._clock.monotonic(), True
        if isinstance(answer, QueueUnavailable):
            self.error = answer
            self._failures += 1
        else:
            self.error, self._failures = None, 0
            self.jobs, self.jobs_as_of = answer.jobs, self._began
            self._missed = set(answer.asked_about - answer.jobs.keys())
        return answer

    def _ask(self, wanted: dict[str, JobRef], clusters: frozenset[str | None]) -> QueueSeen | QueueUnavailable:
        folder = self._context.folder
        jobs = list_everywhere(self._scheduler, folder, clusters)
        if isinstance(jobs, QueueUnavailable):
            return jobs
        ended: dict[str | None, dict[str, EndedJob]] = {}  # by cluster and key
        for key, ref in wanted.items():
            job = jobs.get(key)
            if (job and job.phase is JobPhase.ENDED) or (job is None and key in self._missed):
                known = EndedJob(ref.id, job.state if job else "", folder.agent(key).console_text())
                ended.setdefault(ref.cluster, {})[key] = known
        ends: dict[str, JobEnd] = {}
        for cluster, own in ended.items():
            ends.update(zip(own, self._scheduler.explain_ends(folder, list(own.values()), cluster), strict=True))
        return QueueSeen(jobs, frozenset(wanted), ends)


def list_everywhere(
    scheduler: Scheduler, folder: RunFolder, clusters: Collection[str | None]
) -> dict[str, JobStatus] | QueueUnavailable:
    """The run's jobs on these clusters, or on the usual one if none is named. One that is silent spoils the answer."""
    found: list[tuple[str, JobStatus]] = []
    for cluster in sorted(clusters, key=str) or [None]:
        jobs = scheduler.list_jobs(folder, cluster)
        if isinstance(jobs, QueueUnavailable):
            return jobs
        found += ((key_of(key), dataclasses.replace(job, cluster=cluster)) for key, job in jobs.items())
    return by_key(found)
