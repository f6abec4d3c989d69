"""Having jobs requeued, one at a time, since a preemption may hit hundreds at once."""

from __future__ import annotations

import dataclasses
import functools
from concurrent.futures import Future

from ...base.backoff import exponential
from ...protocol.backend import JobRef, QueueSeen, RequeueJob, RequeueRefused
from ..gateway import Context
from .scheduler import Requeueing, Scheduler

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 20.0  # a job on a dead node takes minutes to end


@dataclasses.dataclass(eq=False)
class _Wanted:
    """A job that is to be requeued."""

    order: RequeueJob
    ref: JobRef
    due: float = 0
    tries: int = 0
    over_at: float | None = None


class Requeuer:
    """Asks until the job is pending or running again, and hides it from listings of the queue that began before."""

    def __init__(self, scheduler: Scheduler, context: Context) -> None:
        self._scheduler, self._context, self._clock = scheduler, context, context.clock
        self._wanted: dict[str, _Wanted] = {}
        self._asked: tuple[_Wanted, Future[Requeueing]] | None = None

    @property
    def is_busy(self) -> bool:
        return self._asked is not None

    @property
    def is_due(self) -> bool:
        return self._next() is not None

    def add(self, order: RequeueJob, ref: JobRef) -> None:
        self._wanted[order.job] = _Wanted(order, ref)

    def drop(self, job: str) -> None:
        self._wanted.pop(job, None)

    def act(self) -> None:
        if wanted := self._next():
            ask = functools.partial(self._scheduler.requeue, self._context.folder, wanted.ref, wanted.order)
            self._asked = wanted, self._context.workers.start(ask)

    def observe(self) -> list[RequeueRefused]:
        if not (self._asked and self._asked[1].done()):
            return []
        (wanted, future), self._asked = self._asked, None
        answer, now = future.result(), self._clock.monotonic()
        wanted.due, wanted.tries = now + exponential(FIRST_PAUSE, wanted.tries, LONGEST_PAUSE), wanted.tries + 1
        wanted.over_at = now if answer.is_over else None
        is_current = self._wanted.get(wanted.order.job) is wanted
        return [RequeueRefused(wanted.order.job, answer.refusal)] if answer.refusal and is_current else []

    def without_unsettled(self, listing: QueueSeen, began: float) -> QueueSeen:
        self._wanted = {
            key: each for key, each in self._wanted.items() if each.over_at is None or each.over_at >= began
        }
        return listing.without_requeued(self._wanted.keys())

    def _next(self) -> _Wanted | None:
        if self._asked:
            return None
        now = self._clock.monotonic()
        return next((each for each in self._wanted.values() if each.over_at is None and each.due <= now), None)
