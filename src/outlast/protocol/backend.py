"""What the core tells a backend, and what a backend observes. None of this is stored."""

from collections.abc import Set
from dataclasses import field
from typing import NamedTuple, Optional, Union

from ..base.process.procs import Identity
from ..base.structs import struct
from .codec import Code
from .resources import Capacity

# Commands, on a site of fixed hosts


@struct(frozen=True)
class StartAgent:
    """Start an agent, whose folder is ready. `AgentEnded` follows some day."""

    agent: str
    host: str


@struct(frozen=True)
class WatchAgent:
    """What is known of an agent: it has said hello, or an earlier coordinator ordered it."""

    agent: str
    host: str
    has_greeted: bool
    process: Optional[Identity]


@struct(frozen=True)
class EndAgent:
    """The agent was dismissed, and ends by itself unless `by_force`."""

    agent: str
    by_force: bool
    is_lost: bool  # so the end of the run does not wait for it


@struct(frozen=True)
class AvoidHosts:
    """Make no new connection to these, except for an agent that is there."""

    hosts: frozenset[str]


# Commands, to a batch scheduler's driver


class JobRequest(NamedTuple):
    """One submission: a job, or an array of equal ones."""

    pool: str
    capacity: Capacity  # of each node; a `mem` of 0 leaves it to the site's default
    seconds: float
    options: tuple[str, ...]
    gpu_type: Optional[str] = None
    host: Optional[str] = None
    nodes: int = 1
    once: bool = False
    jobs: int = 1
    is_array: bool = False
    exclude: tuple[str, ...] = ()
    preemptible: bool = False
    least_seconds: Optional[float] = None  # it would make do with this, and may be given no more
    names_memory: bool = True  # False where the site does not count memory, and would refuse any amount
    label: str = ""  # the run's name, for those who list the queue
    is_verbatim: bool = False  # its options are a batch script's, and say all about its size and time
    may_be_requeued: bool = False

    def keys(self, token: str) -> list[str]:
        """Our names for its jobs."""
        return [f"{token}-{index}" for index in range(self.jobs)] if self.is_array else [token]

    def ids(self, submitted: str) -> list[str]:
        """The scheduler's, given the id that it answered with."""
        return [f"{submitted}_{index}" for index in range(self.jobs)] if self.is_array else [submitted]


class JobRef(NamedTuple):
    """The scheduler's name for a job, once that is known. Each cluster has ids of its own."""

    id: Optional[str] = None
    cluster: Optional[str] = None


def agents_of(job: str, nodes: int) -> list[str]:
    """The first agent of a job has the job's name, and the others that and their rank."""
    return [job, *(f"{job}+{rank}" for rank in range(1, nodes))]


def requeued_agent(job: str, number: int) -> str:
    """The name of the agent that a job has when it has been requeued so many times."""
    return f"{job}+r{number}"


def job_of(agent: str) -> str:
    return agent.partition("+")[0]


@struct(frozen=True)
class SubmitJobs:
    """Submit, with the token in the jobs' name. `SubmitAnswered` follows, and until then no other is asked for."""

    token: str
    request: JobRequest


@struct(frozen=True)
class AdoptJobs:
    """Jobs that are still wanted, from an earlier coordinator. Any other job of the run is cancelled on sight."""

    jobs: dict[str, JobRef]  # by key
    clusters: frozenset[Optional[str]]  # where the run's jobs have gone so far


@struct(frozen=True)
class EndJob:
    """The job is no longer wanted. If its agent `is_exiting`, it gets a moment to end by itself."""

    job: str
    is_exiting: bool
    may_have_dependents: bool = False  # other jobs may wait for it to succeed, so it is in no hurry


@struct(frozen=True)
class RequeueJob:
    """See that the job starts again, unless the scheduler counts more `restarts` already.

    No listing of the queue tells of it until that is done. If it cannot be, `RequeueRefused` follows.
    """

    job: str
    restarts: int
    exclude: tuple[str, ...]
    options: tuple[str, ...]


@struct(frozen=True)
class ExcludeNodes:
    """These jobs were pending at the last poll. Have them keep off these nodes, and no others but their options'."""

    jobs: list[str]
    nodes: tuple[str, ...]
    options: tuple[str, ...]


@struct(frozen=True)
class WatchQueue:
    """Poll the queue this often, from now on."""

    every: float


@struct(frozen=True)
class CheckQueue:
    """Poll the queue as soon as is polite."""


@struct(frozen=True)
class KeepStandby:
    """Keep a job queued that takes over if this coordinator dies, in place of any before.

    It starts when the job `after` has ended. Without that it starts after a delay, and is replaced before then.
    """

    request: JobRequest
    after: Optional[str]


@struct(frozen=True)
class DropStandby:
    """Keep none."""


# To every backend


@struct(frozen=True)
class ShutDown:
    """Every agent has been dismissed. See that nothing is left, and answer with `ShutDownDone`."""


BackendCommand = Union[
    StartAgent,
    WatchAgent,
    EndAgent,
    AvoidHosts,
    SubmitJobs,
    AdoptJobs,
    EndJob,
    RequeueJob,
    ExcludeNodes,
    WatchQueue,
    CheckQueue,
    KeepStandby,
    DropStandby,
    ShutDown,
]


# How a scheduler answers a submission. `words` are its own.


@struct(frozen=True)
class Submitted:
    """The job was taken. Without an id, the queue will tell it."""

    id: Optional[str]
    cluster: Optional[str] = None


@struct(frozen=True)
class MaybeSubmitted:
    """There was no clear answer, so only the queue can tell."""

    words: str


@struct(frozen=True)
class TryLater:
    """The scheduler is down, busy or closed."""

    words: str


@struct(frozen=True)
class OverQuota:
    """The user may not have that many jobs in the queue."""

    words: str


@struct(frozen=True)
class ArrayTooBig:
    """A smaller array may do."""

    words: str


class Obstacle(Code):
    """What about a job is refused, or keeps it waiting."""

    SIZE = "size"
    TIME = "time"
    BOTH = "both"  # their product, such as CPU-hours
    JOBS = "jobs"  # the user's running jobs are as many as is allowed
    UNKNOWN = "unknown"  # it may be size or time, or pass by itself


@struct(frozen=True)
class Rejected:
    """Asking again for the same will not help. Without an `obstacle`, nor will asking for less."""

    words: str
    remedy: str
    obstacle: Optional[Obstacle] = None


@struct(frozen=True)
class WouldTake:
    """The answer to a dry run that passed, with the partition that the job would go to, if the scheduler says."""

    partition: Optional[str] = None


SubmitAnswer = Union[Submitted, MaybeSubmitted, TryLater, OverQuota, ArrayTooBig, Rejected]


# What a scheduler says of a job


class JobPhase(Code):
    """A job's state, as far as decisions go. One that an adapter does not know is `OTHER`, and so alive."""

    PENDING = "pending"
    LAUNCH_FAILED = "launch_failed"  # and it is held
    NEVER_STARTS = "never_starts"  # it was accepted, but will wait for ever
    RUNNING = "running"
    SUSPENDED = "suspended"
    COMPLETING = "completing"
    ENDED = "ended"
    OTHER = "other"


WAITING_PHASES = (JobPhase.PENDING, JobPhase.LAUNCH_FAILED, JobPhase.NEVER_STARTS)


@struct(frozen=True)
class JobStatus:
    """One job in the queue. `state` and `reason` are the scheduler's own words."""

    id: str
    phase: JobPhase
    state: str
    nodes: tuple[str, ...] = ()
    reason: str = ""
    explanation: str = ""  # of the reason, in plain words; for a job that never starts, the remedy
    obstacle: Optional[Obstacle] = None  # of one that waits, if asking for less might help
    is_over_a_limit: bool = False  # that may hold in only some of its partitions, so that it may yet start
    is_behind_others: bool = False  # so room that comes free is not for it
    seconds_left: Optional[float] = None  # of one that runs
    cluster: Optional[str] = None


class JobEndKind(Code):
    """What ended a job."""

    OUT_OF_MEMORY = "out_of_memory"
    PREEMPTED = "preempted"
    TIME_LIMIT = "time_limit"
    FAILED = "failed"  # its script did, or could not be started
    OTHER = "other"


class JobEnd(NamedTuple):
    """How a job ended. `state` is the scheduler's word, and empty if it has forgotten the job."""

    kind: JobEndKind
    state: str
    wrote_nothing: bool = False  # to its console, where a job that fails says why if it can see the run folder


# Observations


@struct(frozen=True)
class AgentEnded:
    """The agent, its guardian and its tasks are known to be dead."""

    agent: str


@struct(frozen=True)
class HostUp:
    """A host has answered, and can be given an agent."""

    host: str


@struct(frozen=True)
class HostDown:
    """A connection ended, or could not be made. The backend tries again by itself."""

    host: str
    why: str
    failures: int  # to connect, in a row


@struct(frozen=True)
class SubmitAnswered:
    """The answer to `SubmitJobs`."""

    answer: SubmitAnswer


@struct(frozen=True)
class QueueSeen:
    """The run's jobs, by key. Only for those `asked_about` does absence mean anything."""

    jobs: dict[str, JobStatus]
    asked_about: frozenset[str]
    ends: dict[str, JobEnd] = field(default_factory=dict)  # of wanted jobs that have ended, or are missing again
    being_requeued: frozenset[str] = frozenset()  # these are left out, since what they show may be of the last start

    def without_requeued(self, keys: Set[str]) -> "QueueSeen":
        if not keys:
            return self
        jobs = {key: job for key, job in self.jobs.items() if key not in keys}
        return QueueSeen(jobs, self.asked_about.difference(keys), self.ends, self.being_requeued.union(keys))


@struct(frozen=True)
class QueueUnavailable:
    """The scheduler did not answer, which proves nothing about any job."""

    words: str
    is_for_good: bool = False  # this host has no way to ask


@struct(frozen=True)
class ExclusionsStand:
    """The scheduler would not carry out `ExcludeNodes` for some of these jobs."""

    jobs: list[str]


@struct(frozen=True)
class RequeueRefused:
    """The scheduler will not start the job again."""

    job: str
    words: str


@struct(frozen=True)
class StandbySettled:
    """All that can be done for now about the standby job behind this one has been done."""

    after: str


@struct(frozen=True)
class StandbyRefused:
    """The scheduler will not take this standby job. It is asked for again now and then."""

    words: str


@struct(frozen=True)
class ShutDownDone:
    """The answer to `ShutDown`."""

    is_confirmed: bool = True  # that nothing is left
    note: str = ""


Observation = Union[
    AgentEnded,
    HostUp,
    HostDown,
    SubmitAnswered,
    QueueSeen,
    QueueUnavailable,
    ExclusionsStand,
    RequeueRefused,
    StandbySettled,
    StandbyRefused,
    ShutDownDone,
]
