"""What a coordinator and an agent say to each other, through the agent's inbox and outbox.

Outlast may be upgraded while jobs wait or SSH hosts work, so each side states its `VERSION`, and refuses any other.
Raise it for every change but a new field that the other side can do without.
"""

from dataclasses import field, fields
from typing import Any, ClassVar, NamedTuple, Optional, Union

from ..base.io.records import Json
from ..base.io.retry import DEFAULT_OUTAGE
from ..base.process.procs import Identity
from ..base.structs import struct
from .body import Body, Script
from .causes import Cause, FaultKind, HealthCheck, Reason, StopKind
from .codec import Decoder, ProtocolError, Record
from .outcomes import Findings, Outcome, Success
from .plan import Checkpoint, Flaky, InputSplit, Rule, ServiceKeys, Stage, Stall
from .provenance import Manifest, TaskManifests
from .resources import Capacity, Resources

VERSION = 7


# To an agent


@struct
class Setup(Record):
    """A coordinator's first word to an agent. The agent drops its queue, and answers with `InStep`."""

    TAG = "setup"
    STORED_AS: ClassVar = {"run_folder": "run"}

    lease: int
    run_folder: str
    run_id: str
    python: Optional[str]  # to start a coordinator with; None where this agent may not take over
    node: str  # empty where the scheduler chooses
    rank: int  # among the agents of its job
    cpus: Optional[int]  # the most to use
    wants_gpus: bool
    idle: float
    beat: float
    health: Optional[str]
    health_folder: str
    health_deadline: float
    drill: bool
    protocol: int = 1
    scheduler: str = ""  # the site's `backend`, if the agent runs in a batch job
    remote: bool = False  # it may see neither the run folder nor the recipe's
    in_allocation: bool = False  # that job is the user's own
    walltime: Optional[float] = None  # seconds until its job ends
    preemptible: Optional[bool] = None
    mem: int = 0  # MB that were asked for
    signals_all: bool = True  # preemption signals every process, and not only the first of each step
    binds_cpus: bool = False  # the site can bind a step to cores
    script_setup: str = ""  # the site's `setup`
    outage: float = DEFAULT_OUTAGE
    gpu_checks: bool = True
    may_be_requeued: bool = False  # its job may start again, with another agent
    kill_wait: Optional[float] = None  # seconds from the scheduler's TERM to its KILL

    @property
    def in_job(self) -> bool:
        return bool(self.scheduler)


@struct
class StageSpec(Record):
    """As much of a stage as an agent needs."""

    name: str
    run: str
    setup: str
    env: dict[str, str]
    workdir: Optional[str]
    wrap: list[str]
    launch: str
    rules: list[Rule]
    stall: Optional[Stall]
    checkpoint: Optional[Checkpoint]
    outputs: list[str]
    folder: str
    inputs: Optional[list[str]] = None
    body: Body = field(default_factory=Script)
    flaky: Optional[Flaky] = None
    code: Optional[str] = None
    untracked: Optional[list[str]] = None
    products: Optional[list[str]] = None
    code_inputs: Optional[list[str]] = None
    service: Optional[ServiceKeys] = None
    watched_metric: Optional[str] = None
    ranked_by: Optional[list[str]] = None

    @classmethod
    def of(cls, stage: Stage) -> "StageSpec":
        return cls(**{each.name: getattr(stage, each.name) for each in fields(cls)})


@struct
class DefineStage(Record):
    """Tasks of this stage that are sent from now on use this spec. Those sent before keep theirs."""

    TAG = "stage"

    spec: StageSpec


class Origin(NamedTuple):
    """Where a needed task has succeeded."""

    attempt: int
    is_shared: bool  # its host saw the run folder


@struct
class StoreFile(Record):
    """The content of a file that tasks will name, such as $OUTLAST_NEEDS."""

    TAG = "file"

    name: str
    content: str
    is_binary: bool = False  # a part that Python calls share, in base64
    origins: list[Origin] = field(default_factory=list)  # on an SSH site, for each line of $OUTLAST_NEEDS


@struct
class Gang(Record):
    """An agent's place in a task on several nodes."""

    rank: int
    nodes: list[str]
    master: str
    port: int


@struct
class TaskExtras(Record):
    """What one task has beyond its id and its stage. Most of the fields are its `TaskDetails` of the same name."""

    params: dict[str, str] = field(default_factory=dict)
    literal: bool = False
    run: Optional[str] = None
    wrap: list[str] = field(default_factory=list)
    wrap_values: dict[str, str] = field(default_factory=dict)
    keep: dict[str, str] = field(default_factory=dict)
    module: Optional[list[str]] = None
    shard: Optional[list[int]] = None
    split: Optional[InputSplit] = None
    output: Optional[str] = None
    output_required: bool = False
    keeps_rows: bool = False
    task_dir: Optional[str] = None
    needs: Optional[str] = None  # the name of a stored file
    gang: Optional[Gang] = None
    suspects: list[int] = field(default_factory=list)  # the rows that have failed by themselves in earlier attempts
    has_progress: bool = False  # an earlier attempt has had the same task folder
    keeps_progress: bool = False  # that is stale, and the user has said to go on from it
    progress_on: list[str] = field(default_factory=list)  # SSH hosts that may have that folder, the latest first
    job_since: int = 0  # the attempt whose job id a batch script keeps, if it keeps one
    resubmitted_by: int = 0  # the attempt in which that script last submitted itself again
    array_submission: int = 0  # rises each time that script's work is replaced, and changes its array id


class TaskOrder(NamedTuple):
    """One attempt to make. It is stored as a list, since there are millions."""

    task: int
    attempt: int
    id: str
    extras: Optional[TaskExtras] = None
    call: str = ""  # a Python call, in base64

    def to_json(self) -> tuple[Any, ...]:
        task, attempt, id_, extras, call = self
        if call:
            return task, attempt, id_, extras and extras.to_json(), call
        return (task, attempt, id_) if extras is None else (task, attempt, id_, extras.to_json())

    @classmethod
    def from_json(cls, row: list[Any]) -> "TaskOrder":
        order = cls(*row)
        return order if order.extras is None else order._replace(extras=TaskExtras.from_json(row[3]))


@struct
class StartTasks(Record):
    """Queue these, and start each in its turn when it fits."""

    TAG = "start"

    stage: str
    size: Resources
    tasks: list[TaskOrder]


@struct
class StopTask(Record):
    """End a task's attempt, or give the task back if it has not started."""

    TAG = "stop"

    task: int
    how: StopKind


@struct
class TimeLeft(Record):
    """The scheduler ends this agent's job in that many seconds, whatever was asked for."""

    TAG = "time_left"

    seconds: float


@struct
class Quit(Record):
    """End every attempt, and then the agent."""

    TAG = "quit"


@struct
class InjectFault(Record):
    """A drill's fault. `field` and `value` are DCGM's, and so is `gpu`, by the id that the task sees."""

    TAG = "inject"

    fault: FaultKind
    agent: str
    task: int
    field: int = 0
    value: int = 0
    gpu: Optional[str] = None


@struct
class CheckHealth(Record):
    """Run the health checks now, as a control for another node's. The answer is `Healthy` or `Unhealthy`."""

    TAG = "check"


@struct
class AvoidGpus(Record):
    """All of the node's GPUs that are quarantined, by the node's own numbers."""

    TAG = "avoid_gpus"

    gpus: list[str]


@struct
class Recall(Record):
    """Give back the tasks that have not started."""

    TAG = "recall"


@struct
class SiteChanged(Record):
    """These parts of the `Setup` are otherwise for the attempts that start from now on."""

    TAG = "site"

    script_setup: str
    cpus: Optional[int]


ToAgent = Union[
    Setup,
    DefineStage,
    StoreFile,
    StartTasks,
    StopTask,
    TimeLeft,
    Quit,
    InjectFault,
    CheckHealth,
    AvoidGpus,
    Recall,
    SiteChanged,
]


# From an agent


@struct
class Hello(Record):
    """The agent has run its health checks. It is ready for work, unless `Unhealthy` came first."""

    TAG = "hello"
    STORED_AS: ClassVar = {"walltime": "life"}

    node: str
    capacity: Capacity
    clock: float  # its node's time of day
    walltime: Optional[float]  # seconds until its job ends
    shared: bool  # it sees the run folder
    address: str
    rank: int
    process: Optional[Identity]
    protocol: int = 1
    gpus: dict[str, str] = field(default_factory=dict)  # the node's own number for each id that tasks see
    job_id: Optional[str] = None  # the scheduler's, as its tasks see it
    restarts: int = 0  # of that job, as the scheduler counts them


class TaskRows(NamedTuple):
    """The rows that a running shard has reported so far."""

    task: int
    attempt: int
    rows: float


@struct
class LiveMetrics(Record):
    """What a running attempt has reported so far. Its curves have their points and peaks only now and then."""

    task: int
    attempt: int
    findings: Findings
    seconds_left: Optional[float] = None  # by its `total_steps`
    at: float = 0  # when the coordinator heard that


class GpuUse(NamedTuple):
    """A running attempt's own use of its GPUs on one node, at the latest sample. What is unknown is None."""

    task: int
    utilisation: Optional[int]  # per cent, as a mean over its GPUs
    memory_mb: Optional[int]  # on the fullest
    idle_gpus: int
    idle_seconds: int  # for which all of those have been


class HungPath(NamedTuple):
    """An attempt waits for this path, whose filesystem does not answer."""

    task: int
    path: str


@struct
class Heartbeat(Record):
    """The agent is alive."""

    TAG = "beat"

    node: str
    rows: list[TaskRows] = field(default_factory=list)
    metrics: list[LiveMetrics] = field(default_factory=list)  # that have changed
    gpus: list[GpuUse] = field(default_factory=list)
    hung: list[HungPath] = field(default_factory=list)


@struct
class InStep(Record):
    """The agent now listens to the coordinator of this lease. Any task that it does not hold, it never will start."""

    TAG = "in_step"

    lease: int
    holds: list[int]


class TaskStart(NamedTuple):
    """When an attempt started, by its node's clock."""

    task: int
    at: float


class TaskDevices(NamedTuple):
    """The GPUs that an attempt has on one node, by the ids that it sees."""

    task: int
    gpus: list[str]


@struct
class Progress(Record):
    """Successes of tasks on this node alone, and attempts that are about to start."""

    TAG = "work"

    succeeded: list[Success]
    started: list[TaskStart]
    devices: list[TaskDevices] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)  # that the agent has not sent before
    made_from: list[TaskManifests] = field(default_factory=list)  # of running attempts

    def to_json(self) -> Json:
        """Both ways are spelt out, since an agent sends one of these for every task."""
        data = {"succeeded": [each.to_json() for each in self.succeeded], "started": self.started, "t": self.TAG}
        if self.devices:
            data["devices"] = self.devices
        if self.manifests:
            data["manifests"] = [each.to_json() for each in self.manifests]
        if self.made_from:
            data["made_from"] = self.made_from
        return data

    @classmethod
    def from_json(cls, data: Json) -> "Progress":
        if data.keys() != {"succeeded", "started", "t"}:
            return super().from_json(data)
        return cls(list(map(Success.from_json, data["succeeded"])), list(map(TaskStart._make, data["started"])))


@struct
class WantsMore(Record):
    """This shard's worker is about to run out of rows, and can start another shard of the same set beside it."""

    TAG = "wants_more"

    task: int


@struct
class AttemptEnded(Record):
    """An attempt failed here, or this node's part of one on several nodes is over."""

    TAG = "ended"
    STORED_AS: ClassVar = {"outcome": "result"}

    task: int
    attempt: int
    outcome: Outcome


@struct
class CancelArray(Record):
    """A batch script has run `scancel` on other tasks of its array."""

    TAG = "cancel_array"

    task: int
    spans: Optional[list[list[int]]]  # the start, stop and step of each range of indices. None for all
    waiting: bool  # whether that goes for those that have not started
    running: bool


@struct
class GaveBack(Record):
    """The agent has not started these, and will not."""

    TAG = "returned"

    tasks: list[int]


@struct
class Departure(Record):
    """Why an agent goes. The attempts that it has not reported on fail with this cause."""

    cause: Cause
    why: str
    reason: Optional[Reason] = None


@struct
class Leaving(Record):
    """The agent takes no more work, and is ending what it has."""

    TAG = "leaving"
    INLINED: ClassVar = ("departure",)

    departure: Departure


@struct
class Bye(Record):
    """The agent's last word, or its guardian's: none of its tasks is alive."""

    TAG = "bye"
    INLINED: ClassVar = ("departure",)

    departure: Departure


@struct
class Unhealthy(Record):
    """A health check failed, and the agent starts nothing."""

    TAG = "unfit"

    node: str
    why: str
    check: Optional[HealthCheck] = None
    rechecks: bool = False  # it goes on checking, and tells each result


@struct
class Healthy(Record):
    """Every health check has just passed."""

    TAG = "fit"


@struct
class GpuFault(Record):
    """One of the agent's GPUs is sick, and it no longer uses it. `gpu` is the node's own number."""

    TAG = "gpu_fault"

    gpu: str
    why: str
    check: HealthCheck


@struct
class WrittenOff(Record):
    """All that is held by processes which the agent cannot kill. It shrinks again if they die."""

    TAG = "written_off"

    cpus: int
    mem: int
    gpus: list[str]


@struct
class Resized(Record):
    """The agent has this many CPUs from now on."""

    TAG = "resized"

    cpus: int


@struct
class HealthWarning(Record):
    """A health check found something that is worth showing, and no fault."""

    TAG = "warning"

    text: str
    check: Optional[HealthCheck] = None


@struct
class InjectionReport(Record):
    """Whether a drill's fault could be injected."""

    TAG = "injected"

    fault: FaultKind
    error: Optional[str]
    gpu: Optional[str]


FromAgent = Union[
    Hello,
    Heartbeat,
    InStep,
    Progress,
    AttemptEnded,
    CancelArray,
    WantsMore,
    GaveBack,
    Leaving,
    Bye,
    Unhealthy,
    Healthy,
    GpuFault,
    WrittenOff,
    Resized,
    HealthWarning,
    InjectionReport,
]

decode_from_agent: Decoder[FromAgent] = Decoder(FromAgent)
_decode_to_agent: Decoder[ToAgent] = Decoder(ToAgent)


def decode_to_agent(data: Json) -> ToAgent:
    """The version is checked before all else, since a setup of another version may have any shape."""
    if data.get("t") == Setup.TAG and (spoken := data.get("protocol", 1)) != VERSION:
        raise ProtocolError(f"it speaks protocol {spoken}, and this agent speaks {VERSION}")
    return _decode_to_agent(data)


def mismatch(node: str, detail: object) -> str:
    """What to tell the user when the two sides do not understand each other."""
    return (
        f"the agent on {node} is of another release of outlast than the coordinator ({detail}). "
        "Have the same release on every host, then run again"
    )


ORDER = "order"  # its file, in a folder like an agent's
PASSED_ENV = "passed"  # beside it on an SSH host, until it has been read


@struct
class ShellOrder(Record):
    """For the program that `outlast shell` starts on a node: all that an agent would be told for an attempt."""

    setup: Setup
    spec: StageSpec
    size: Resources
    task: TaskOrder
    needs: Optional[StoreFile]
