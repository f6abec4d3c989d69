"""Submits a run's jobs, watches them in the queue, seldom, and cancels those that are no longer wanted.

Only jobs just seen under this run's name are ever cancelled, since an id alone may be stale or another's.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from ...base.text import some_of
from ...protocol import backend
from ...protocol.backend import (
    BackendCommand,
    JobPhase,
    JobRef,
    JobStatus,
    Observation,
    QueueSeen,
    QueueUnavailable,
    ShutDownDone,
)
from ..gateway import Backend, Context
from .poller import QueuePoller, list_everywhere
from .requeuer import Requeuer
from .scheduler import RunAgents, Scheduler, key_of
from .standby import StandbyJob

EXIT_SECONDS = 10.0  # for a dismissed agent to end its job by itself
EXIT_SECONDS_AT_THE_END = 0.5  # the same, once the run is shutting down
CANCEL_SECONDS = 120.0  # for a scheduler that does not answer, at the end of a run
COMPLETING_SECONDS = 8.0  # for cancelled jobs to leave the queue, at the end of a run
JUST_SEEN = 5.0  # seconds for which a poll still proves that a pending job's id is ours
# Before the first poll of shutting down. Dismissed agents end their own jobs, so that one is often all that it takes.
SHUTDOWN_PAUSE = 0.05


class _Submission(NamedTuple):
    """A submission that has not been answered."""

    request: backend.JobRequest
    keys: list[str]
    answer: Future[backend.SubmitAnswer]


class BatchDriver(Backend):
    """Carries out the core's orders on a scheduler. Of its own accord it only cancels what the core has not ordered."""

    def __init__(
        self, scheduler: Scheduler, context: Context, standby_patience: float, clusters: Iterable[str | None] = ()
    ) -> None:
        """`clusters` are those that the site's options name. Any other that takes a job is watched too."""
        self._scheduler, self._context, self._clock = scheduler, context, context.clock
        self._own_job = backend.job_of(context.host) if context.host else None
        self._poller = QueuePoller(scheduler, context)
        self._standby = StandbyJob(scheduler, context, standby_patience)
        self._requeuer = Requeuer(scheduler, context)
        self._wanted: dict[str, JobRef] = {}  # by key
        self._exiting_since: dict[str, float] = {}
        self._unhurried: set[str] = set()  # those of them whose end other jobs may depend on
        self._clusters = frozenset(clusters)
        self._submission: _Submission | None = None
        self._excluding: list[tuple[list[str], Future[bool]]] = []  # with the keys of the jobs
        self._cancelling: Future[None] | None = None
        self._fresh_listing: QueueSeen | None = None  # that has yet to be searched for unwanted jobs
        self._doomed: list[JobStatus] = []  # to be cancelled
        self._is_shutting_down = False
        self._shutdown_since: float | None = None

    def observe(self) -> list[Observation]:
        observations: list[Observation] = []
        if self._submission and self._submission.answer.done():
            observations.append(self._take_answer(self._submission))
        observations += self._requeuer.observe()
        if listing := self._poller.take():
            if isinstance(listing, QueueSeen):
                self._fresh_listing = listing = self._requeuer.without_unsettled(listing, self._poller.jobs_as_of)
                self._learn_ids(listing)
            observations.append(listing)
        for keys, update in [each for each in self._excluding if each[1].done()]:
            self._excluding.remove((keys, update))
            if not update.result():
                observations.append(backend.ExclusionsStand(keys))
        observations += self._standby.observe(self._poller)
        if self._is_shutting_down and (answer := self._shut_down()):
            self._is_shutting_down = False
            observations.append(answer)
        return observations

    @property
    def has_plans(self) -> bool:
        return bool(self._doomed) or self._standby.is_due or self._requeuer.is_due

    def execute(self, commands: list[BackendCommand]) -> None:
        for command in commands:
            self._obey(command)
        if self._fresh_listing:
            self._doomed, self._fresh_listing = self._unwanted_in(self._fresh_listing), None
        if self._doomed and (self._cancelling is None or self._cancelling.done()):
            cancel, self._doomed = functools.partial(self._cancel, self._doomed), []
            self._cancelling = self._context.workers.start(cancel)
        self._standby.act()
        self._requeuer.act()
        if self._poller.is_due():
            in_flight = set(self._submission.keys if self._submission else ())
            self._poller.poll({key: ref for key, ref in self._wanted.items() if key not in in_flight}, self._clusters)

    def leave(self) -> None:
        """Cancels the job that this coordinator is in, and the standbys behind it, unless that job is still wanted.

        Such a standby would only move in again, unless it is the one that this coordinator has handed over to. And a
        wide job that has lost a node never ends by itself.
        """
        own_id = self._scheduler.own_job_id()
        if self._own_job is None or own_id is None or self._own_job in self._wanted:
            return
        if tokens := [each for each in self._standby.tokens_behind(self._own_job) if each != self._standby.token]:
            jobs = list_everywhere(self._scheduler, self._context.folder, self._clusters)
            if not isinstance(jobs, QueueUnavailable):
                self._cancel([jobs[key] for key in tokens if key in jobs and jobs[key].phase is not JobPhase.ENDED])
        self._scheduler.cancel([own_id], None)

    def _obey(self, command: BackendCommand) -> None:  # noqa: C901 (a table, one case to a command)
        match command:
            case backend.SubmitJobs(token, request):
                self._wanted.update(dict.fromkeys(request.keys(token), JobRef()))
                submit = functools.partial(self._scheduler.submit, request, RunAgents(self._context.folder, token))
                self._submission = _Submission(request, request.keys(token), self._context.workers.start(submit))
            case backend.AdoptJobs(jobs, clusters):
                self._wanted, self._clusters = dict(jobs), self._clusters | clusters
            case backend.EndJob():
                self._end(command)
            case backend.RequeueJob(job):
                self._requeuer.add(command, self._wanted[job])
            case backend.ExcludeNodes():
                self._exclude(command)
            case backend.WatchQueue(every):
                self._poller.every = every
            case backend.CheckQueue():
                self._poller.is_urgent = True
            case backend.KeepStandby():
                self._standby.keep(command, self._ref_of(command.after))
            case backend.DropStandby():
                self._standby.drop()
            case backend.ShutDown():
                self._is_shutting_down = True

    def _end(self, command: backend.EndJob) -> None:
        job = command.job
        now, seen = self._clock.monotonic(), self._poller.jobs.get(job)
        self._wanted.pop(job, None)
        self._requeuer.drop(job)
        if command.is_exiting:
            self._exiting_since[job] = now
            self._unhurried.update([job] * command.may_have_dependents)
        is_just_seen = now - self._poller.jobs_as_of < JUST_SEEN
        if seen and seen.phase in backend.WAITING_PHASES and is_just_seen and job != self._own_job:
            self._doomed.append(seen)

    def _exclude(self, command: backend.ExcludeNodes) -> None:
        jobs = {key: self._poller.jobs[key] for key in command.jobs if key in self._poller.jobs}
        for cluster in {job.cluster for job in jobs.values()}:
            own = {key: job.id for key, job in jobs.items() if job.cluster == cluster}
            ask = functools.partial(
                self._scheduler.exclude, list(own.values()), command.nodes, command.options, cluster
            )
            self._excluding.append((list(own), self._context.workers.start(ask)))

    def _cancel(self, jobs: list[JobStatus]) -> None:
        for cluster in {job.cluster for job in jobs}:
            self._scheduler.cancel([job.id for job in jobs if job.cluster == cluster], cluster)

    def _ref_of(self, job: str | None) -> JobRef | None:
        """None until its id is known."""
        ref = self._wanted.get(job or "", JobRef())
        if job is not None and job == self._own_job:
            seen = self._poller.jobs.get(job)
            ref = JobRef(self._scheduler.own_job_id(), seen.cluster if seen else ref.cluster)
        return ref if ref.id else None

    def _take_answer(self, submission: _Submission) -> backend.SubmitAnswered:
        self._submission = None
        answer = submission.answer.result()
        if isinstance(answer, backend.Submitted) and answer.id:
            self._clusters |= {answer.cluster}
            for key, id_ in zip(submission.keys, submission.request.ids(answer.id), strict=True):
                if key in self._wanted:
                    self._wanted[key] = JobRef(id_, answer.cluster)
        return backend.SubmitAnswered(answer)

    def _learn_ids(self, listing: QueueSeen) -> None:
        """Before the core hears of them, since its next command may name a job whose submission gave no id."""
        for key in self._wanted.keys() & listing.jobs.keys():
            self._wanted[key] = JobRef(listing.jobs[key].id, listing.jobs[key].cluster)

    def _leftovers(self, jobs: dict[str, JobStatus]) -> dict[str, JobStatus]:
        """The live ones, but for the standby job and the one that we are in."""
        spared = (self._own_job, self._standby.token)
        return {key: job for key, job in jobs.items() if job.phase is not JobPhase.ENDED and key not in spared}

    def _unwanted_in(self, listing: QueueSeen) -> list[JobStatus]:
        now, patience = self._clock.monotonic(), EXIT_SECONDS_AT_THE_END if self._is_shutting_down else EXIT_SECONDS
        self._exiting_since = {
            key: since
            for key, since in self._exiting_since.items()
            if now - since < (EXIT_SECONDS if key in self._unhurried else patience)
        }
        self._unhurried.intersection_update(self._exiting_since)
        unwanted = []
        for key, job in self._leftovers(listing.jobs).items():
            is_exiting = job.phase is JobPhase.RUNNING and key in self._exiting_since
            # Of two jobs with one key, either may be the one that works. The other ends by itself.
            if key_of(key) not in self._wanted and not is_exiting and job.phase is not JobPhase.COMPLETING:
                unwanted.append(job)
        return unwanted

    def _shut_down(self) -> ShutDownDone | None:
        """None until a poll that began after the last submission has found nothing, or there is no use in waiting."""
        poller, now, name = self._poller, self._clock.monotonic(), self._scheduler.name
        if poller.error and poller.error.is_for_good:
            why = f"The run's jobs were not checked: {poller.error.words}. `outlast cancel` on a login node does."
            return ShutDownDone(False, why)
        if self._submission or self._standby.is_busy or self._requeuer.is_busy:
            self._shutdown_since = None
            return None
        if self._shutdown_since is None:
            self._shutdown_since = now
        waited, left = now - self._shutdown_since, list(self._leftovers(poller.jobs).values())
        if not left and poller.jobs_as_of >= self._shutdown_since:
            return ShutDownDone()
        is_completing = bool(left) and all(job.phase is JobPhase.COMPLETING for job in left)
        if waited > COMPLETING_SECONDS and is_completing and not poller.error:
            ids = some_of([job.id for job in left])
            return ShutDownDone(True, f"Job {ids} is cancelled, but {name} still waits for its node.")
        if waited > CANCEL_SECONDS:
            why = poller.error.words if poller.error else "they are still listed"
            return ShutDownDone(
                False,
                f"{name} did not confirm that this run's jobs are gone ({why}). "
                "Each ends by itself when it starts; `outlast cancel` checks again.",
            )
        poller.within = max(SHUTDOWN_PAUSE, waited / 2) if waited > SHUTDOWN_PAUSE else None
        return None
