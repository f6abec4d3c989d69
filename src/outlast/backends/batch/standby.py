"""A job kept in the queue only to take over if this coordinator dies."""

from __future__ import annotations

import functools
from concurrent.futures import Future

from ...protocol.backend import (
    JobPhase,
    JobRef,
    KeepStandby,
    MaybeSubmitted,
    Rejected,
    StandbyRefused,
    StandbySettled,
    SubmitAnswer,
    Submitted,
)
from ..gateway import Context
from .poller import QueuePoller
from .scheduler import RunStandby, Scheduler

RETRY_SECONDS = 30.0


class StandbyJob:
    """Keeps one such job queued while it is wanted. It cancels none: the driver does, once one is no longer `token`.

    One that follows no job is set to start after twice `patience`, and is replaced when half of that has passed.
    """

    def __init__(self, scheduler: Scheduler, context: Context, patience: float) -> None:
        self._scheduler, self._context, self._clock = scheduler, context, context.clock
        self._patience = patience
        self._wanted: KeepStandby | None = None
        self._after: JobRef | None = None
        self._submitting: Future[SubmitAnswer] | None = None
        self._queued_at = self._not_before = 0.0
        self._has_reported = False
        self._asked: dict[str, str | None] = {}  # the job that each was to follow, by token
        self.token: str | None = None
        self.is_due = False  # it changes only where the coordinator will check its lease before the next `act`

    @property
    def is_busy(self) -> bool:
        return self._submitting is not None

    def keep(self, wanted: KeepStandby, after: JobRef | None) -> None:
        if self._wanted and self._wanted.request.capacity != wanted.request.capacity:
            self._not_before = 0  # what was refused was another job
        self._wanted, self._after, self.token, self._has_reported = wanted, after, None, False
        self.is_due = self._may_submit()

    def drop(self) -> None:
        self._wanted, self.token, self.is_due = None, None, False

    def tokens_behind(self, job: str) -> list[str]:
        return [token for token, after in self._asked.items() if after == job]

    def act(self) -> None:
        if self._wanted is None or not self.is_due:
            return
        self.is_due, self.token = False, f"next{self._context.lease}x{len(self._asked) + 1}"
        self._asked[self.token] = self._wanted.after
        program = RunStandby(self._context.folder, self.token, self._after, 2 * self._patience)
        submit = functools.partial(self._scheduler.submit, self._wanted.request, program)
        self._submitting = self._context.workers.start(submit)

    def observe(self, poller: QueuePoller) -> list[StandbySettled | StandbyRefused]:
        if self._submitting and self._submitting.done():
            submitting, self._submitting = self._submitting, None
            answer = submitting.result()
            self._queued_at = self._clock.monotonic()
            if not isinstance(answer, Submitted | MaybeSubmitted):
                self.token, self._not_before = None, self._queued_at + RETRY_SECONDS
            if isinstance(answer, Rejected):
                return [StandbyRefused(answer.words)]
        elif self.token and not self._submitting and self._needs_replacing(self.token, poller):
            self.token = None
        self.is_due = self._may_submit()
        if self._has_reported or self.is_busy or self.is_due or not (self._wanted and self._wanted.after):
            return []
        self._has_reported = True
        return [StandbySettled(self._wanted.after)]

    def _may_submit(self) -> bool:
        if self._wanted is None or (self._wanted.after and self._after is None):
            return False
        return self.token is None and not self.is_busy and self._clock.monotonic() >= self._not_before

    def _needs_replacing(self, token: str, poller: QueuePoller) -> bool:
        if self._after is None and self._clock.monotonic() - self._queued_at > self._patience:
            return True
        job = poller.jobs.get(token)  # a controller that crashes can forget one
        return poller.jobs_as_of > self._queued_at and (job is None or job.phase is JobPhase.ENDED)
