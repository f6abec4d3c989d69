"""A batch scheduler in memory, and a clock that moves only when it is told to."""

import itertools
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from outlast.backends.batch.driver import BatchDriver
from outlast.backends.batch.scheduler import Requeueing, RunStandby
from outlast.backends.gateway import BatchGateway
from outlast.base.errors import OutlastError
from outlast.protocol import backend
from outlast.protocol.backend import JobEnd, JobEndKind, JobPhase, JobStatus, Obstacle
from outlast.protocol.inventory import BatchCluster, NodeKind, Offer
from outlast.protocol.resources import Capacity, Resources

NODE = Capacity(cpus=4, mem=4000, gpus=2)
DEFAULT_MB_PER_CPU = 500


class FakeClock:
    def __init__(self):
        self.now = 1000.0
        self.offset = 1.8e9  # of the time of day, which a test may make jump

    def time(self):
        return self.now + self.offset

    def monotonic(self):
        return self.now


class InlineWorkers:
    """Does the work at once. The loop still sees its result only at the next step."""

    def start(self, work):
        future = Future()
        try:
            future.set_result(work())
        except (OSError, OutlastError) as error:
            future.set_exception(error)
        return future

    def wake(self):
        pass

    def wait(self, seconds):
        raise AssertionError("the fake site's folder never fails")


@dataclass(eq=False)
class Job:
    id: str
    key: str
    request: backend.JobRequest
    program: object
    submitted: float
    place: int
    phase: JobPhase = JobPhase.PENDING
    nodes: list = field(default_factory=list)
    started: float | None = None
    granted: float = 0
    end: JobEnd | None = None
    restarts: int = 0

    @property
    def size(self):
        cpus, mem, gpus = self.request.capacity
        return Resources(cpus, mem or cpus * DEFAULT_MB_PER_CPU, gpus)


class MemoryScheduler:
    """Starts jobs in order, wherever they fit. `on_start` and `on_end` are told of each."""

    name = "Fake"

    def __init__(self, clock, nodes, on_start, on_end):
        self._clock, self._on_start, self._on_end = clock, on_start, on_end
        self._ids = itertools.count(100)
        self.nodes, self.down = list(nodes), set()
        self.jobs, self.calls = [], []
        self._started = []  # less some that have ended
        # What a test can set.
        self.time_limit, self.announced_max_array, self.max_array, self.max_submitted = 3600.0, 100, 100, 10**6
        self.is_down = self.is_full = self.hides_jobs = False
        self.allows_updates = self.allows_requeues = True
        self.is_preemptible = False
        self.answers = deque()  # to give the next submissions: (the answer, whether the job is taken all the same)
        self.held_by_others = {}  # by node
        self.is_fifo = False  # no job starts while an older one waits for room
        self.refuses = lambda request: None  # the obstacle, at submission
        self.never_starts = lambda request: None  # the obstacle, shown only in the queue
        self.gap = math.inf  # the longest job that can start now
        self.cuts_time_to = math.inf  # whatever a job would make do with
        self.most_gpus_at_once = self.most_jobs_at_once = math.inf
        self.is_exclusive, self.announced_limits, self.maintenance, self.has_prolog = False, (), (), False
        self.announced_busy_nodes = frozenset()

    @property
    def live(self):
        return [job for job in self.jobs if job.phase is not JobPhase.ENDED]

    @property
    def running(self):
        self._started = [job for job in self._started if job.phase is not JobPhase.ENDED]
        return sorted(self._started, key=lambda job: job.place)

    def calls_of(self, name):
        return [at for called, at in self.calls if called == name]

    # As the driver sees it

    def submit(self, request, program):
        self.calls.append(("submit", self._clock.now))
        if self.is_down:
            return backend.TryLater("it is down")
        if request.is_array and request.jobs > self.max_array:
            return backend.ArrayTooBig("too many elements")
        if len(self.live) + request.jobs > self.max_submitted:
            return backend.OverQuota("too many jobs")
        if obstacle := self.refuses(request):
            return backend.Rejected("against the rules", "Ask for less.", obstacle)
        first = str(next(self._ids))
        answer, is_taken = self.answers.popleft() if self.answers else (backend.Submitted(first), True)
        if is_taken:
            for key, id_ in zip(request.keys(program.token), request.ids(first), strict=True):
                self.jobs.append(Job(id_, key, request, program, self._clock.now, len(self.jobs)))
        return answer

    def list_jobs(self, folder, cluster):
        self.calls.append(("list", self._clock.now))
        if self.is_down:
            return backend.QueueUnavailable("it is down")
        return {} if self.hides_jobs else {job.key: self._status(job) for job in self.jobs}

    def explain_ends(self, folder, jobs, cluster):
        ends = {job.id: job.end for job in self.jobs if job.end}
        return [ends.get(job.id, JobEnd(JobEndKind.OTHER, "")) for job in jobs]

    def cancel(self, ids, cluster):
        self.calls.append(("cancel", self._clock.now))
        for job in self.live:
            if job.id in ids and not self.is_down:
                self.end(job, "CANCELLED")

    def exclude(self, ids, nodes, options, cluster):
        self.calls.append(("exclude", self._clock.now))
        for job in self.live:
            if job.id in ids and self.allows_updates:
                job.request = job.request._replace(exclude=nodes)
        return self.allows_updates

    def requeue(self, folder, ref, order):
        self.calls.append(("requeue", self._clock.now))
        job = next(job for job in self.jobs if job.id == ref.id)
        if self.is_down:
            return Requeueing(is_over=False)
        if job.restarts <= order.restarts:
            if not self.allows_requeues:
                return Requeueing(is_over=True, refusal="it is disabled")
            self.start_again(job)
        job.request = job.request._replace(exclude=order.exclude)
        return Requeueing(is_over=True)

    # As time and tests move it

    def start_again(self, job):
        self.end(job, "REQUEUED")
        self._started = self.running
        job.phase, job.end, job.nodes, job.restarts = JobPhase.PENDING, None, [], job.restarts + 1

    def step(self):
        is_blocked = self.is_down or self.is_full
        refused = set()  # requests for which there is no room, until a job ends
        for job in self.live:
            may_start = job.phase is JobPhase.PENDING and not is_blocked and job.request not in refused
            if may_start and self._is_released(job) and self._is_allowed(job):
                self._start(job)
                refused |= {job.request} if job.phase is JobPhase.PENDING else set()
                is_blocked = self.is_fifo and job.phase is JobPhase.PENDING
            elif job.phase is JobPhase.RUNNING and self._clock.now > job.started + job.granted:
                self.end(job, "TIMEOUT", JobEndKind.TIME_LIMIT)
                refused.clear()

    def end(self, job, state, kind=JobEndKind.OTHER):
        if job.phase is not JobPhase.ENDED:
            job.phase, job.end = JobPhase.ENDED, JobEnd(kind, state)
            self._on_end(job)

    def _status(self, job):
        state = job.end.state if job.end else job.phase.name
        if job.phase is JobPhase.RUNNING:
            left = job.started + job.granted - self._clock.now
            return JobStatus(job.id, job.phase, state, tuple(job.nodes), seconds_left=left)
        if job.phase is JobPhase.ENDED:
            return JobStatus(job.id, job.phase, state, tuple(job.nodes))
        if job.phase is JobPhase.PENDING and (obstacle := self.never_starts(job.request)):
            return JobStatus(job.id, JobPhase.NEVER_STARTS, state, (), "OverLimit", "Ask for less.", obstacle)
        obstacle = Obstacle.SIZE if len(self.running) < self.most_jobs_at_once else Obstacle.JOBS
        return JobStatus(
            job.id,
            job.phase,
            state,
            tuple(job.nodes),
            "Busy",
            "the cluster is busy",
            obstacle,
            is_behind_others=self.is_full,
        )

    def _is_allowed(self, job):
        request, running = job.request, self.running
        gpus = sum(each.size.gpus for each in running) + job.size.gpus
        is_within_limits = gpus <= self.most_gpus_at_once and len(running) < self.most_jobs_at_once
        fits_the_gap = (request.least_seconds or request.seconds) <= self.gap
        return is_within_limits and fits_the_gap and not self.never_starts(request)

    def _is_released(self, job):
        if not isinstance(job.program, RunStandby):
            return True
        if job.program.after:
            return not any(other.id == job.program.after.id for other in self.live)
        return self._clock.now >= job.submitted + job.program.delay

    def _start(self, job):
        request = job.request
        allowed = [node for node in self.nodes if request.host in (None, node) and node not in request.exclude]
        fitting = [node for node in allowed if node not in self.down and self._free(node).holds(job.size)]
        if len(fitting) >= request.nodes:
            job.phase, job.nodes, job.started = JobPhase.RUNNING, fitting[: request.nodes], self._clock.now
            job.granted = min(request.least_seconds or request.seconds, self.cuts_time_to)  # as Slurm's backfill may
            self._started.append(job)
            self._on_start(job)

    def _free(self, node):
        free = NODE.less(self.held_by_others[node]) if node in self.held_by_others else NODE
        for job in self._started:
            if node in job.nodes and job.phase is not JobPhase.ENDED:
                free = Capacity(0, 0, 0) if self.is_exclusive else free.less(job.size)
        return free


class _SeenFromAJob:
    """The scheduler, for a coordinator that may be inside one of its jobs."""

    def __init__(self, scheduler, host):
        self._scheduler, self._host = scheduler, host

    def __getattr__(self, name):
        return getattr(self._scheduler, name)

    def own_job_id(self):
        return next((job.id for job in self._scheduler.jobs if job.key == backend.job_of(self._host or "")), None)


class MemoryGateway(BatchGateway):
    """All that a scheduler needs beside its adapter."""

    def __init__(self, site, scheduler):
        super().__init__(site)
        self._scheduler = scheduler

    def inventory(self):
        scheduler, nodes = self._scheduler, frozenset(self._scheduler.nodes)

        def offer(options, host, routes):
            kind = NodeKind(nodes & {host} or nodes, NODE.cpus, NODE.mem, {"": NODE.gpus}, scheduler.time_limit, False)
            return Offer(
                [kind._replace(is_exclusive=scheduler.is_exclusive, preemptible=scheduler.is_preemptible)], None
            )

        return BatchCluster(
            scheduler.name,
            nodes,
            scheduler.announced_max_array,
            offer,
            scheduler.announced_limits,
            scheduler.maintenance,
            scheduler.has_prolog,
            scheduler.announced_busy_nodes,
        )

    def connect(self, context):
        return BatchDriver(_SeenFromAJob(self._scheduler, context.host), context, self.site.lost_after)

    def survey(self, say):
        return {}

    def has_successors(self, folder, remains):
        return bool(self._scheduler.live)

    def describe(self, request):
        return repr(request)

    def dry_run(self, request, nodes, say):
        return backend.WouldTake()
