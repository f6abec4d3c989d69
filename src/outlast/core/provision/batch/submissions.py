"""Submitting jobs, one request at a time, and what to make of each answer."""

from __future__ import annotations

import random
from typing import NamedTuple

from ....protocol import backend
from ....protocol.backend import JobRequest, Rejected, SubmitAnswer
from ....protocol.facts import JobOrdered, JobSubmitted
from ...decisions import DiscardChannel
from ..provisioner import Parts
from .autoscale import MOST_JOBS, Order
from .cluster import ClusterTopology
from .exclusions import Exclusions
from .refusals import Refusals

LONGEST_BACKOFF = 60.0
REFUSALS_TO_BLAME_ARRAYS = 2
JITTER = (0.7, 1.3)
QUOTA_PAUSE = 30.0
QUOTA_FREES_AFTER = 1.5  # from the end of one of our jobs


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
        self._may_be_unable = is_on_a_node  # to submit at all, until one job has been taken
        self._chance = random.Random(f"{self._state.plan.session}/{self._state.lease}")
        self._in_flight: _InFlight | None = None
        self._failures = 0
        self._not_before = 0.0
        self._batch = MOST_JOBS  # the most to ask for at once; a quota lowers it
        self._doubts_arrays = False  # one was refused, so the same is being asked for as a single job
        self._is_probing = False  # with single jobs, from then until one is taken
        self._arrays_to_blame = 0  # times in a row that a single job was taken where an array was refused
        self._has_just_filled_quota = False
        self.at_quota = False  # even a single job was refused as one too many, and none has been taken since
        self.has_met_quota = False  # at any time
        self.trouble: str | None = None  # for `status`

    @property
    def is_busy(self) -> bool:
        return self._in_flight is not None

    @property
    def is_ready(self) -> bool:
        return not self.is_busy and self._out.now.steady >= self._not_before

    def jobs_in_flight(self) -> list[str]:
        return self._in_flight.request.keys(self._in_flight.token) if self._in_flight else []

    def put_off(self, seconds: float) -> None:
        self._not_before = max(self._not_before, self._out.now.steady + seconds)

    def a_job_ended(self) -> None:
        if self.at_quota:
            self._failures = 0
            self._not_before = min(self._not_before, self._out.now.steady + QUOTA_FREES_AFTER)

    def submit(self, order: Order) -> None:
        sized = order.sized
        request, spec, size = sized.request, order.queue.spec, order.queue.size
        excluded = self._exclusions.for_new_job(spec, size, request.nodes, int(request.capacity.gpus), request.exclude)
        request = request._replace(jobs=min(request.jobs, self._batch), exclude=excluded)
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

    def answered(self, answer: SubmitAnswer) -> None:
        assert self._in_flight is not None
        asked, self._in_flight = self._in_flight, None
        self._exclusions.answered(isinstance(answer, backend.Submitted), bool(asked.request.exclude))
        if isinstance(answer, backend.Submitted):
            self._accepted(asked, answer)
            return
        self._back_off()
        self.trouble = f"{self._cluster.scheduler} to take a job ({answer.words})"
        if isinstance(answer, backend.MaybeSubmitted):
            return
        self._withdraw(asked)
        if isinstance(answer, backend.OverQuota):
            self._over_quota(asked.request)
        elif isinstance(answer, backend.ArrayTooBig):
            self._cluster.max_array = asked.request.jobs // 2
            self._failures, self._not_before = 0, 0
        elif isinstance(answer, Rejected):
            self._rejected(asked, answer)

    def _accepted(self, asked: _InFlight, answer: backend.Submitted) -> None:
        self._failures, self.at_quota, self.trouble = 0, False, None
        self._has_just_filled_quota, self._may_be_unable = self.has_met_quota, False
        self._batch = min(self._batch * 2, MOST_JOBS)
        self._refusals.accepted(asked.first)
        if asked.request.is_array:
            self._arrays_to_blame = 0
        elif self._doubts_arrays:
            self._arrays_to_blame += 1
        if self._is_probing:
            self._batch = MOST_JOBS
        self._doubts_arrays = self._is_probing = False
        if self._arrays_to_blame >= REFUSALS_TO_BLAME_ARRAYS:
            self._cluster.max_array = 0
        if answer.id:
            for job, job_id in zip(asked.request.keys(asked.token), asked.request.ids(answer.id), strict=True):
                self._out.record(JobSubmitted(job, job_id, answer.cluster))

    def _back_off(self) -> None:
        pause = min(2**self._failures, LONGEST_BACKOFF) * self._chance.uniform(*JITTER)
        self._failures += 1
        self._not_before = self._out.now.steady + pause

    def _withdraw(self, asked: _InFlight) -> None:
        for job in asked.request.keys(asked.token):
            for name in self._state.jobs[job].order.agents:
                if agent := self._state.agents.get(name):
                    self._out.issue(DiscardChannel(agent))
                    self._fleet.dismiss(agent, f"{self._cluster.scheduler} did not take its job")

    def _over_quota(self, request: JobRequest) -> None:
        self.at_quota, self.has_met_quota = request.jobs == 1, True
        self._batch = max(1, request.jobs // 2)
        self.trouble = "room under your limit on submitted jobs, which counts your other jobs too"
        if request.jobs > 1:
            self._failures, self._not_before = 0, 0
        elif self._has_just_filled_quota:  # so the end of one of our own jobs is what to wait for
            self._not_before = self._out.now.steady + QUOTA_PAUSE
        self._has_just_filled_quota &= request.jobs > 1

    def _rejected(self, asked: _InFlight, answer: Rejected) -> None:
        self._doubts_arrays = asked.request.is_array and answer.obstacle is backend.Obstacle.UNKNOWN
        if self._doubts_arrays:
            self._batch, self._is_probing = 1, True
        self._failures, self._not_before, self.trouble = 0, 0, None  # other pools are not held up
        if self._doubts_arrays or self._refusals.ask_for_less(asked.first, answer.obstacle, answer.words):
            return
        if asked.request.exclude:
            self._exclusions.refused()
        else:
            self._refusals.rejected(asked.first, answer, self._may_be_unable)
