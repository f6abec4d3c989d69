"""Submitting jobs, one request at a time, and what to make of each answer."""

from __future__ import annotations

import random
from typing import NamedTuple

from ....base.backoff import exponential
from ....protocol import backend
from ....protocol.backend import JobRequest, Rejected, SubmitAnswer
from ....protocol.facts import JobOrdered, JobSubmitted
from ..provisioner import Parts
from . import tuning
from .cluster import ClusterTopology
from .exclusions import Exclusions
from .planner import Submission
from .refusals import Refusals


class _InFlight(NamedTuple):
    """The request whose answer is awaited."""

    token: str
    request: JobRequest
    first: JobOrdered


class Submissions:
    """Puts each intent in the journal before the scheduler hears of it. It backs off, and learns the site's limits."""

    def __init__(
        self, parts: Parts, cluster: ClusterTopology, refusals: Refusals, exclusions: Exclusions, is_on_a_node: bool
    ) -> None:
        self._out, self._fleet, self._state = parts.out, parts.fleet, parts.out.state
        self._cluster, self._refusals, self._exclusions = cluster, refusals, exclusions
        self._limits = cluster.limits
        self._may_be_unable = is_on_a_node  # to submit at all, until one job has been taken
        self._chance = random.Random(f"{self._state.plan.session}/{self._state.lease}")
        self._in_flight: _InFlight | None = None
        self._failures = 0
        self._not_before = 0.0
        self._doubts_arrays = False  # one was refused, so the same is being asked for as a single job
        self._is_probing = False  # with single jobs, from then until one is taken
        self._arrays_to_blame = 0  # times in a row that a single job was taken where an array was refused
        self._has_just_filled_quota = False
        self.waiting_for: list[str] = []  # for `status`

    @property
    def is_busy(self) -> bool:
        return self._in_flight is not None

    @property
    def is_ready(self) -> bool:
        return not self.is_busy and self._out.now.steady >= self._not_before

    def jobs_in_flight(self) -> list[str]:
        return self._in_flight.request.keys(self._in_flight.token) if self._in_flight else []

    def a_job_ended(self) -> None:
        if self._limits.at_quota:
            self._failures = 0
            self._not_before = min(self._not_before, self._out.now.steady + tuning.QUOTA_FREES_AFTER)

    def submit(self, submission: Submission) -> list[str]:
        """Returns our names for its jobs."""
        sized, spec, size = submission.sized, submission.queue.spec, submission.queue.size
        request = sized.request._replace(label=self._state.plan.name)
        excluded = self._exclusions.for_new_job(spec, size, request.nodes, request.exclude)
        request = request._replace(jobs=min(request.jobs, self._limits.most_submitted), exclude=excluded)
        if request.jobs == 1 and (self._is_probing or not request.once):
            request = request._replace(is_array=False)
        token = self._fleet.new_token()
        for job in request.keys(token):
            ordered = JobOrdered(
                job=job,
                agents=backend.agents_of(job, request.nodes),
                capacity=request.capacity,
                pool=request.pool,
                node="",
                once=request.once,
                at=self._out.now.wall,
                walltime=request.seconds,
                preemptible=request.preemptible,
                stage=spec.name,
                size=size,
                share=sized.share,
                slots=sized.slots,
                min_walltime=request.least_seconds,
                max_walltime=sized.longest,
                excluded=list(excluded),
            )
            self._fleet.order(ordered)
        self._in_flight = _InFlight(token, request, self._state.jobs[request.keys(token)[0]].order)
        self._out.tell_backend(backend.SubmitJobs(token, request))
        return request.keys(token)

    def answered(self, answer: SubmitAnswer) -> None:
        assert self._in_flight is not None
        asked, self._in_flight = self._in_flight, None
        self._exclusions.answered(isinstance(answer, backend.Submitted), bool(asked.request.exclude))
        if isinstance(answer, backend.Submitted):
            self._accepted(asked, answer)
            return
        self._back_off()
        self.waiting_for = [f"{self._cluster.scheduler} to take a job ({answer.words})"]
        if isinstance(answer, backend.OverQuota):
            self._over_quota(asked.request)
        elif isinstance(answer, backend.ArrayTooBig):
            self._limits.max_array = asked.request.jobs // 2
            self._failures, self._not_before = 0, 0
        elif isinstance(answer, Rejected):
            self._rejected(asked, answer)

    def _accepted(self, asked: _InFlight, answer: backend.Submitted) -> None:
        self._failures, self._limits.at_quota, self.waiting_for = 0, False, []
        self._has_just_filled_quota, self._may_be_unable = self._limits.has_met_quota, False
        self._limits.most_submitted = min(self._limits.most_submitted * 2, tuning.MOST_JOBS)
        self._refusals.accepted(asked.first)
        if asked.request.is_array:
            self._arrays_to_blame = 0
        elif self._doubts_arrays:
            self._arrays_to_blame += 1
        if self._is_probing:
            self._limits.most_submitted = tuning.MOST_JOBS
        self._doubts_arrays = self._is_probing = False
        if self._arrays_to_blame >= tuning.REFUSALS_TO_DROP_A_FEATURE:
            self._limits.max_array = 0
        if answer.id:
            for job, job_id in zip(asked.request.keys(asked.token), asked.request.ids(answer.id), strict=True):
                self._out.record(JobSubmitted(job, job_id, answer.cluster))

    def _back_off(self) -> None:
        pause = exponential(tuning.FIRST_PAUSE, self._failures, tuning.LONGEST_PAUSE) * self._chance.uniform(
            *tuning.JITTER
        )
        self._failures += 1
        self._not_before = self._out.now.steady + pause

    def _over_quota(self, request: JobRequest) -> None:
        self._limits.at_quota, self._limits.has_met_quota = request.jobs == 1, True
        self._limits.most_submitted = max(1, request.jobs // 2)
        self.waiting_for = ["room under your limit on submitted jobs, which counts your other jobs too"]
        if request.jobs > 1:
            self._failures, self._not_before = 0, 0
        elif self._has_just_filled_quota:  # so the end of one of our own jobs is what to wait for
            self._not_before = self._out.now.steady + tuning.QUOTA_PAUSE
        self._has_just_filled_quota &= request.jobs > 1

    def _rejected(self, asked: _InFlight, answer: Rejected) -> None:
        self._doubts_arrays = asked.request.is_array and answer.obstacle is backend.Obstacle.UNKNOWN
        if self._doubts_arrays:
            self._limits.most_submitted, self._is_probing = 1, True
        self._failures, self._not_before, self.waiting_for = 0, 0, []  # other pools are not held up
        if self._doubts_arrays or self._refusals.ask_for_less(asked.first, answer.obstacle, answer.words):
            return
        if asked.request.exclude:
            self._exclusions.refused()
        else:
            self._refusals.rejected(asked.first, answer, self._may_be_unable)
