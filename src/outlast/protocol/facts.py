"""Every fact that a journal can hold. `core.apply` says what each does to a run's state.

A fact's meaning is part of the run folder's format. Add fields with defaults, or raise `FORMAT` and extend
`store.upgrade`. Tasks go by number, and `Spans` are runs of them, as start, stop, start, stop...
"""

from dataclasses import field
from typing import ClassVar, NamedTuple, Optional, Union

from ..base.compact.idlist import IdList
from ..base.structs import struct
from . import steering
from .causes import Budget, EndKind, HealthCheck, NodeState, StopKind
from .codec import Decoder, Record
from .messages import Departure, Hello, InjectionReport, TaskDevices, TaskStart, WrittenOff
from .outcomes import LogPlace, Outcome, Success
from .plan import Plan, ShardSet, Stage, TaskDetails
from .provenance import Change, Manifest, TaskManifests, Verdict
from .resources import Capacity, Resources
from .search import Goal

Spans = list[int]
PASSING = "passing"  # the kind of every failure that is known not to be the task's own
NAMED_AT_ONCE = 65_536  # by one fact


# The run


class Position(NamedTuple):
    """A place in the journal."""

    segment: int = 0
    offset: int = 0


@struct
class LeaseOpened(Record):
    """The first fact of a segment: a coordinator took over, and accepts the journal up to `after`."""

    TAG = "open"

    format: int
    lease: int
    after: Position
    at: float


@struct
class Planned(Record):
    """A `run` began. Every stage is to be listed again, and what was known of the nodes is forgotten."""

    TAG = "plan"

    plan: Plan
    at: float


@struct
class Noted(Record):
    """Something to tell the user."""

    TAG = "note"

    text: str
    check: Optional[HealthCheck] = None  # that found it


@struct
class AddingClosed(Record):
    """The program that held the run open has added its last task."""

    TAG = "closed"


@struct
class RunEnded(Record):
    """Nothing more starts. Agents may still be shutting down."""

    TAG = "end"
    STORED_AS: ClassVar = {"kind": "reason"}

    kind: EndKind
    message: str
    at: float
    unusable_nodes: dict[str, str] = field(default_factory=dict)  # and why, where the lack of them ended it


@struct
class RunCopied(Record):
    """The journal so far is of the run that this folder was copied from. Its agents and attempts stay that run's."""

    TAG = "copied"

    at: float


@struct
class FaultInjected(Record):
    """For a drill, which follows the journal."""

    TAG = "injected"
    INLINED: ClassVar = ("report",)

    agent: str
    report: InjectionReport
    at: float


# Stages


@struct
class TasksNamed(Record):
    """These ids get the next task numbers, for good."""

    TAG = "tasks"

    stage: str
    ids: IdList


class DetailsChange(NamedTuple):
    """A task's details from now on."""

    task: int
    details: Optional[TaskDetails]


@struct
class StageListed(Record):
    """A stage's members, or with `adds` more of them. The `active` ones are to run; the rest are only counted."""

    TAG = "listed"

    stage: str
    members: Spans
    active: Spans
    details: list[DetailsChange]
    shard_sets: list[ShardSet]
    adds: bool = False
    unselected: int = 0  # the recipe's tasks that no `run` has chosen


@struct
class StageRevised(Record):
    """Attempts of this stage that are assigned from now on use this spec."""

    TAG = "revised"

    spec: Stage


@struct
class StageAdded(Record):
    """A Python program has named another stage."""

    TAG = "stage_added"

    spec: Stage


@struct
class StagePassedOver(Record):
    """`--only` wants nothing of this stage."""

    TAG = "passed_over"

    stage: str


@struct
class StageFailed(Record):
    """It could not be listed or merged."""

    TAG = "stage_error"

    stage: str
    why: str
    bad_input: bool


@struct
class StageHalted(Record):
    """No more of its tasks start, since they all get the same error or lack the same thing."""

    TAG = "halted"

    stage: str
    why: str


@struct
class ArrayResubmitted(Record):
    """Work of a stage's batch script is being replaced, and gets a new array id, as from a new sbatch."""

    TAG = "array_resubmitted"

    stage: str
    names: list[str] = field(default_factory=list)  # of whole arrays, or the ids of single elements


REMOVED = "removed"  # in place of the version of a merge target that a later stage has removed


@struct
class StageMerged(Record):
    """Its shards were joined; or, without `done`, the result has gone or changed, and must be made again."""

    TAG = "merged"

    stage: str
    done: bool
    versions: dict[str, str] = field(default_factory=dict)  # of its targets. Format 1 had none
    editors: list[str] = field(default_factory=list)  # later stages, of which one has changed a target
    altered: list[str] = field(default_factory=list)  # the targets that are to be made again


@struct
class ExportsNamed(Record):
    """Shards are about to be written to these files of its `output`."""

    TAG = "exporting"

    stage: str
    patterns: dict[str, str]  # by target: the `output` of its set


@struct
class ShardExported(Record):
    """That attempt's output is now at its target."""

    TAG = "exported"

    stage: str
    target: str
    task: int
    attempt: int
    version: str


@struct
class ExportsRemoved(Record):
    """These files were of shards that there no longer are."""

    TAG = "unexported"

    stage: str
    targets: list[str]


@struct
class TasksReset(Record):
    """They wait again, with a fresh budget, and with `afresh` an empty task folder."""

    TAG = "reset"
    STORED_AS: ClassVar = {"fixed": "mended"}

    tasks: Spans
    afresh: bool
    fixed: bool = False  # perhaps; so that they succeed now says nothing against the nodes where they failed
    keeps_values: bool = False  # a trial that starts afresh is otherwise sampled anew


@struct
class TrialSampled(Record):
    """A trial that has been assigned gets these values. Only now is it sent to its agents."""

    TAG = "sampled"

    task: int
    values: dict[str, str]


@struct
class TasksPruned(Record):
    """They have been stopped as hopeless, and no attempt of theirs is under way. They do not run again."""

    TAG = "pruned"

    tasks: list[int]
    goal: Optional[Goal] = None  # that they were judged by; None if a program stopped them


@struct
class TasksJudged(Record):
    """What becomes of these tasks' results or progress, and why. A rerun without `changes` was asked for by --redo."""

    TAG = "judged"

    tasks: Spans
    verdict: Verdict
    changes: list[Change]


@struct
class OldFoldersRemoved(Record):
    """The task folders that these tasks' successes have replaced are gone."""

    TAG = "folders_removed"

    tasks: Spans


@struct
class TasksWithdrawn(Record):
    """The user cancelled them. They are still counted."""

    TAG = "withdrawn"

    tasks: Spans


class SeenOutput(NamedTuple):
    """The time of change tells it from the output that it replaces."""

    task: int
    changed_at: int


@struct
class OutputsSeen(Record):
    """The outputs of these accepted attempts are there and whole, and are about to be moved."""

    TAG = "seen"

    outputs: list[SeenOutput]


@struct
class OutputsPublished(Record):
    """The outputs of these accepted attempts are under their final names."""

    TAG = "published"

    tasks: list[int]


# Agents and nodes


@struct
class JobOrdered(Record):
    """The intent to obtain agents. It is in the journal before the site is asked."""

    TAG = "ordered"
    STORED_AS: ClassVar = {"walltime": "life", "min_walltime": "least_life", "max_walltime": "longest_life"}

    job: str
    agents: list[str]
    capacity: Capacity  # of each
    pool: str
    node: str  # empty where a scheduler chooses
    once: bool  # each takes one task, then leaves
    at: float
    # The rest is for a batch scheduler's jobs.
    walltime: Optional[float] = None
    preemptible: Optional[bool] = None
    stage: str = ""  # with `size`, the task that it was asked for
    size: Optional[Resources] = None
    share: float = 1  # of a node, that each of its agents counts as
    slots: int = 1  # the tasks of that size that it was cut for; 0 for one task with no room to spare
    min_walltime: Optional[float] = None  # that it would make do with, if that is less than `walltime`
    max_walltime: Optional[float] = None  # that the site was thought to give any job
    excluded: list[str] = field(default_factory=list)  # nodes, beyond those in the site's options


@struct
class JobSubmitted(Record):
    """The scheduler's own name for a job."""

    TAG = "submitted"

    job: str
    id: str
    cluster: Optional[str]


@struct
class JobRequeued(Record):
    """The intent to start a task's job again under the same id, with a new agent that is for that task alone."""

    TAG = "requeued"

    job: str
    agent: str
    task: int
    restarts: int  # that the scheduler had counted at the start that has ended
    at: float
    excluded: list[str] = field(default_factory=list)


@struct
class AgentUp(Record):
    """An agent said hello."""

    TAG = "up"
    INLINED: ClassVar = ("hello",)

    agent: str
    hello: Hello
    at: float
    ends_at: Optional[float]


@struct
class MailRead(Record):
    """An agent's outbox has been acted on up to here."""

    TAG = "cursor"

    agent: str
    offset: int


@struct
class AgentGone(Record):
    """An agent gets no more work. Unless it is `dead` it has only gone silent, and its tasks may still be running."""

    TAG = "gone"
    INLINED: ClassVar = ("departure",)

    agent: str
    departure: Departure
    at: float
    dead: bool


@struct
class AgentDead(Record):
    """Proof has come that nothing of an agent that went silent still runs."""

    TAG = "dead"

    agent: str


@struct
class NodeStateChanged(Record):
    """A node's health has a new state."""

    TAG = "node"
    STORED_AS: ClassVar = {"is_cleared": "acquitted"}
    node: str
    state: NodeState
    why: str
    at: float
    is_cleared: bool = False  # by comparison, so that it takes more to suspect it again
    forgiven: bool = False  # by the user, which wipes its record
    remembered: bool = False  # it was quarantined outside this run
    check: Optional[HealthCheck] = None  # that an unhealthy node has failed
    for_this_run: bool = False  # the evidence is too thin for later runs to be told


@struct
class GpuQuarantined(Record):
    """One GPU gets no more work. It goes by its node's own number."""

    TAG = "gpu"

    node: str
    gpu: str
    why: str
    at: float


@struct
class ResourcesWrittenOff(Record):
    """All that an agent cannot use from now on."""

    TAG = "written_off"
    INLINED: ClassVar = ("held",)

    agent: str
    held: WrittenOff


# Attempts


@struct
class TasksAssigned(Record):
    """A new attempt of each of these tasks, all of one stage, goes to these agents."""

    TAG = "assigned"

    agents: list[str]
    tasks: Spans
    size: Resources
    port: Optional[int] = None  # where several nodes meet
    revision: Optional[int] = None  # of the tasks' spec; where it is not stated, the latest


@struct
class AttemptsStarted(Record):
    """They have left their agent's queue. A short attempt without GPUs may end without this."""

    TAG = "started"
    STORED_AS: ClassVar = {"starts": "rows"}

    starts: list[TaskStart]
    agent: str = ""  # on whose node the devices are
    devices: list[TaskDevices] = field(default_factory=list)


@struct
class ManifestsRecorded(Record):
    """New manifests, and those that running attempts are made from. An attempt's end names its own."""

    TAG = "manifests"

    new: list[Manifest] = field(default_factory=list)
    attempts: list[TaskManifests] = field(default_factory=list)


@struct
class AttemptStopping(Record):
    """Its agents are told to end it."""

    TAG = "stopping"

    task: int
    how: StopKind


@struct
class RankEnded(Record):
    """One node's part of an attempt is over, and others are not."""

    TAG = "rank"
    STORED_AS: ClassVar = {"outcome": "result"}

    task: int
    agent: str
    outcome: Outcome


@struct
class TasksReturned(Record):
    """They never started, so the attempt does not count."""

    TAG = "returned"

    tasks: Spans
    at: float


@struct
class RankLog(Record):
    """Where one node's output of an attempt on several nodes is."""

    agent: str
    log: Optional[LogPlace]


@struct
class AttemptsSucceeded(Record):
    """Accepted successes of one stage, of one size, from one agent."""

    TAG = "succeeded"
    STORED_AS: ClassVar = {"successes": "rows"}

    agent: str
    successes: list[Success]
    at: float
    ranks: list[RankLog] = field(default_factory=list)
    late: bool = False  # its attempt had been given up for lost
    is_long: bool = False  # all of them ran so long that they may have begun before an outage


@struct
class RetryDecision(Record):
    """What follows a failure."""

    STORED_AS: ClassVar = {"text": "next", "needs_other_node": "insist"}

    again: bool
    budget: Optional[Budget]  # that pays, or has run out
    text: str
    avoid: list[str] = field(default_factory=list)  # nodes
    needs_other_node: bool = False  # another node is worth asking the site for
    delay: float = 0
    resumes: bool = False  # from a checkpoint
    grown: Optional[Resources] = None  # the size that its stage has learned
    needs_own_gpu: bool = False  # from now on, in place of the part of one that it asked for
    keeps_job: bool = False  # its job is requeued, so that the next attempt has the same job id


@struct
class Evidence(Record):
    """What a failure was taken to show. It is stored, so that a later change of policy cannot rewrite history."""

    is_blamable: bool = False  # a bad node can cause such a failure
    may_pass: bool = False  # it is known not to be the task's own, as when the network fails
    is_excused: bool = False  # an outage is known to have caused it
    is_long: bool = False  # the attempt may have begun well before whatever made it fail
    counts_for_stage: bool = False  # towards opening its circuit breaker
    counts_for_node: bool = False
    has_failed_elsewhere: bool = False  # on a node that was working


@struct
class AttemptFailed(Record):
    """An attempt's end, and the decision on it. On several nodes, this is the rank that explains the others."""

    TAG = "failed"
    STORED_AS: ClassVar = {"fingerprint": "likeness"}
    INLINED: ClassVar = ("outcome", "decision", "evidence")

    task: int
    attempt: int
    agent: str
    node: str
    once: bool
    outcome: Outcome
    fingerprint: str  # equal for failures with the same error
    decision: RetryDecision
    evidence: Evidence
    at: float
    ranks: list[RankLog] = field(default_factory=list)
    fenced_by: list[str] = field(default_factory=list)  # silent agents that `no_overlap` waits for

    @property
    def kind(self) -> str:
        """Equal for failures that one outage could cause."""
        return PASSING if self.evidence.may_pass else self.fingerprint


@struct
class FailuresFinal(Record):
    """These tasks were given up, and no suspect node or outage is left that could explain that. Users may be told."""

    TAG = "final"
    tasks: list[int]


@struct
class ProbeOrdered(Record):
    """A task that was given up gets a free try: elsewhere, or if it `returns` on the node where it failed."""

    TAG = "probe"

    task: int
    node: str
    at: float
    returns: bool = False


@struct
class ProbeDropped(Record):
    """That try is no longer needed."""

    TAG = "probe_dropped"

    task: int


@struct
class AttemptsRefunded(Record):
    """These tasks' failures on this node were its fault. Those `reopened` had been given up, and wait again."""

    TAG = "refunded"

    node: str
    tasks: list[int]
    reopened: list[int]


# Outages


@struct
class OutageBegan(Record):
    """A stage's circuit breaker opens: its tasks get the same error on every node, so only probes are started."""

    TAG = "outage"

    stage: str
    kind: str  # of the failures, as `AttemptFailed.kind`
    why: str
    at: float


@struct
class OutageEased(Record):
    """It is half open, since an attempt has worked on this node. The `witnesses` show whether failed tasks work too."""

    TAG = "outage_eased"

    stage: str
    node: str
    witnesses: list[int]


@struct
class OutageEnded(Record):
    """It closes. Unless the outage `has_passed`, the failures stand."""

    TAG = "outage_ended"

    stage: str
    has_passed: bool
    at: float


@struct
class AttemptsExcused(Record):
    """These tasks' failures of that kind were an outage's. Those `reopened` had been given up, and wait again."""

    TAG = "excused"

    kind: str
    tasks: list[int]
    reopened: list[int]


RunFact = Union[LeaseOpened, Planned, Noted, AddingClosed, RunEnded, RunCopied, FaultInjected]
StageFact = Union[
    TasksNamed,
    StageListed,
    StageRevised,
    StageAdded,
    StagePassedOver,
    StageFailed,
    StageHalted,
    ArrayResubmitted,
    StageMerged,
    ExportsNamed,
    ShardExported,
    ExportsRemoved,
    TasksReset,
    TrialSampled,
    TasksPruned,
    TasksJudged,
    OldFoldersRemoved,
    TasksWithdrawn,
    OutputsSeen,
    OutputsPublished,
]
AgentFact = Union[
    JobOrdered,
    JobSubmitted,
    JobRequeued,
    AgentUp,
    MailRead,
    AgentGone,
    AgentDead,
    NodeStateChanged,
    GpuQuarantined,
    ResourcesWrittenOff,
]
AttemptFact = Union[
    TasksAssigned,
    AttemptsStarted,
    ManifestsRecorded,
    AttemptStopping,
    RankEnded,
    TasksReturned,
    AttemptsSucceeded,
    AttemptFailed,
    FailuresFinal,
    ProbeOrdered,
    ProbeDropped,
    AttemptsRefunded,
]
OutageFact = Union[OutageBegan, OutageEased, OutageEnded, AttemptsExcused]
SteeringFact = Union[
    steering.PlanRevised,
    steering.StageReopened,
    steering.StageFixed,
    steering.TasksDropped,
    steering.TasksUnlisted,
    steering.AttemptsInvalidated,
    steering.HoldChanged,
    steering.TasksPrioritized,
    steering.AgentResized,
    steering.RequestAnswered,
]
Fact = Union[RunFact, StageFact, AgentFact, AttemptFact, OutageFact, SteeringFact]

decode_fact: Decoder[Fact] = Decoder(Fact)
