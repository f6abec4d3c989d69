"""The small picture of a run that `status` and the live display show. It can always be rebuilt from the journal."""

from collections.abc import Callable
from dataclasses import asdict, field, replace
from typing import Optional

from ..base.io.records import Json
from ..base.io.retry import DEFAULT_OUTAGE
from ..base.structs import struct
from ..base.text import plural
from .causes import Cause, EndKind
from .codec import Code, Record
from .steering import RequestAnswered

EXIT_SUCCEEDED, EXIT_FAILED, EXIT_REFUSED, EXIT_NOT_FINISHED = range(4)
_LEAST_STALL, _STALL_IN_PAUSES = 10.0, 5


def has_stalled(quiet_for: float, usual_pause: float) -> bool:
    """Whether nothing has been done for so long that the pace so far says nothing of the time left."""
    return quiet_for > max(_LEAST_STALL, _STALL_IN_PAUSES * usual_pause)


class RunStatus(Code):
    """Where a run stands. These words are public."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"


@struct
class Counts(Record):
    """Tasks by state."""

    total: int
    waiting: int
    running: int
    succeeded: int
    failed: int
    skipped: int
    pruned: int = 0
    unselected: int = 0  # not in the total
    stale: int = 0  # of those that have succeeded
    cancelled: int = 0  # of those that wait; this one is not public

    def public(self) -> Json:
        return {key: value for key, value in asdict(self).items() if key != "cancelled"}


@struct
class RowProgress(Record):
    """Of a sharded stage, with what its running shards have reported."""

    done: int
    total: Optional[int]
    per_second: Optional[float] = None
    seconds_left: Optional[float] = None


@struct
class StageSummary(Record):
    """One stage's line."""

    name: str
    counts: Counts
    remark: Optional[str]
    rows: Optional[RowProgress] = None
    rejects: int = 0
    merged: dict[str, str] = field(default_factory=dict)  # the version of each target


@struct
class FailureGroup(Record):
    """Tasks that were given up with the same error, with the evidence of one."""

    count: int
    tasks: list[str]  # the first few
    allowed: bool
    cause: Optional[Cause]
    why: str
    node: str
    tail: Optional[list[str]]
    next: str


@struct
class RecentFailure(Record):
    """A failed attempt, for the live display."""

    id: str
    attempt: int
    node: str
    why: str
    next: str
    at: float


@struct
class Leader(Record):
    """A task, with a few of its metrics."""

    id: str
    is_running: bool
    metrics: Json
    values: dict[str, str] = field(default_factory=dict)  # of a trial


@struct
class Leaders(Record):
    """The tasks with the lowest, or highest, last value of a metric."""

    metric: str
    is_lowest: bool
    tasks: list[Leader]


@struct
class TaskGpus(Record):
    """A running task's own use of its GPUs on one node. These fields are public, and what is unknown is None."""

    id: str
    node: str
    gpus: float
    gpu_util_pct: Optional[int]
    gpu_memory_mb: Optional[int]
    idle_gpus: int
    idle_seconds: int


@struct
class Summary(Record):
    """A run, or some of its tasks, at one moment."""

    name: str
    site: str
    session: str  # empty until a plan is in the journal
    request: Json
    state: RunStatus
    exit_code: int
    exit_code_of_selection: int  # of the tasks that the latest `run` was about
    began: float
    is_under_way: bool  # bad input or a refusal would have shown by now
    ended: Optional[float]
    reason: Optional[EndKind]
    counts: Counts
    stages: list[StageSummary]
    quarantined: list[str]  # nodes
    paused: dict[str, str]
    nodes: int
    notes: list[str]
    problems: list[str]
    failures: list[FailureGroup]
    more_failures: int
    recent: list[RecentFailure]
    waiting_for: list[str]
    quarantined_gpus: list[str] = field(default_factory=list)  # as NODE:INDEX
    outage: float = DEFAULT_OUTAGE  # the site's
    held: bool = False  # some tasks, or all
    is_probing: bool = False  # a stage waits out an outage, and starts a task only now and then
    answers: list[RequestAnswered] = field(default_factory=list)  # the last few
    best: list[Leaders] = field(default_factory=list)  # once it has ended: the best task of each search or sweep
    budget: list[str] = field(default_factory=list)  # how much of each kind is spent
    is_out_of_budget: bool = False  # and has ended for that reason
    # Only a saved summary has these.
    ends_at: Optional[float] = None  # by its tasks' `total_steps`
    protocol: int = 1  # the version that its coordinator speaks
    leaders: Optional[Leaders] = None
    gpus: list[TaskGpus] = field(default_factory=list)
    stage_waits: dict[str, list[str]] = field(default_factory=dict)  # what the ready tasks of each wait for
    lease: Optional[int] = None
    position: list[int] = field(default_factory=list)  # in the journal
    unconfirmed: bool = False  # something of the run may have been left on the site

    @property
    def is_live(self) -> bool:
        return self.state is RunStatus.RUNNING

    def with_rejects_in(self, file_of: Callable[[str], str]) -> "Summary":
        """With a note that names each file of them. It has their count only at the end, since a note is shown once."""
        notes = [
            f"{stage.name}: {'rows' if self.is_live else plural(stage.rejects, 'row')} failed, and "
            f"{'was' if stage.rejects == 1 and not self.is_live else 'were'} written to {file_of(stage.name)}"
            for stage in self.stages
            if stage.rejects
        ]
        return replace(self, notes=self.notes + notes)
