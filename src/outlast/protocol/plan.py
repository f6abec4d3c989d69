"""A checked recipe, frozen as plain data so that any coordinator can carry on from it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Optional, TypedDict

from ..base.io.records import Json
from ..base.io.retry import DEFAULT_OUTAGE
from ..base.structs import struct
from ..base.taskid import params_of
from .body import Body, Script, decode_body
from .provenance import ChangedTasks
from .resources import Resources
from .search import Best, Goal, Search

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# Where an axis's values come from, when they are read from files.
FILE_AXES = ("glob", "lines")
MAX_TASKS = 10_000_000  # in a run
INDEX = "index"  # the parameter of a batch script's tasks, if it is an array
SLOWEST_BEAT, BEATS_TO_BE_LOST = 2.0, 6


class Need(NamedTuple):
    """A stage that must succeed first: all of it, or those of its tasks that have the `same` values."""

    stage: str
    same: tuple[str, ...] = ()
    partial: bool = False  # they need only have ended, with a success among them
    same_host: bool = False
    best: Best | None = None  # only those are listed in $OUTLAST_NEEDS

    def to_json(self) -> list[Any]:
        if self.best:
            return list(self)
        return list(self[:4] if self.partial or self.same_host else self[:2])

    @classmethod
    def from_json(cls, row: list[Any]) -> Need:
        need = cls(row[0], tuple(row[1]), *row[2:])
        return need._replace(best=Best(Goal(*row[4][0]), *row[4][1:])) if need.best else need


# These keep the sparse shape in which a recipe gives them.


class Rule(TypedDict):
    """One of a stage's `rules`."""

    cause: str
    match: NotRequired[str]
    exit_code: NotRequired[int]
    stop: NotRequired[bool]


class Flaky(TypedDict):
    """Failures that a stage is known to have by chance. No recipe has this key; an importer sets it."""

    signatures: list[list[str]]  # tried after the built-in ones, on the whole log: a pattern, its meaning and its hint
    tries: dict[str, int]  # the most attempts, by `Hint`. A `transient` failure without a hint counts as FLAKY


class Stall(TypedDict):
    """A stage's `stall`."""

    after: float
    progress: NotRequired[str]


class Checkpoint(TypedDict):
    """A stage's `checkpoint`."""

    signal: str
    grace: float
    max_resumes: int
    done: NotRequired[str]
    ignore_term: NotRequired[bool]


class ServiceKeys(TypedDict):
    """A stage's `service`."""

    run: str
    ready_timeout: float
    ready: NotRequired[str]


# A stage's `shards`. One of its keys is a word of Python's.
Shards = TypedDict(
    "Shards",
    {
        "count": int,
        "rows": int,
        "files": int,
        "from": str,
        "input": str,
        "merge": str,
        "output": str,
        "limit": int,  # no key of a recipe's: the rows that `run --limit` takes
        "keeps_rows": bool,
        "incremental": bool,
        "header": bool,
    },
    total=False,
)


class TableKeys(TypedDict, total=False):
    """The keys of a stage's `table`, beside its `file`."""

    decimal: str
    odd_rows: str


class Upstream(TypedDict):
    """What a stage takes over from the one that its shards are `from`."""

    names: list[str]  # of the parameters in its ids, but for `shard`
    has_table: bool
    is_late: bool


class Notify(TypedDict):
    """A recipe's or a site's `notify`. The variables in its URLs have not been replaced."""

    when: list[str]
    run: NotRequired[str]
    to: NotRequired[list[str]]
    folder: NotRequired[str]  # the recipe's


class StageOverrides(TypedDict, total=False):
    """A site's keys for one stage."""

    options: list[str]
    mode: str
    time: float


class InputSplit(TypedDict):
    """A shard's input, as ranges of the input files."""

    format: str  # a kind of file; or FILES, for a list of the files; or WHOLE, for a copy of the one
    suffix: str
    delimiter: str
    # Path, start and stop. Then, for text, how to read it if it has blank rows to drop; for columns, its first block.
    parts: list[list[Any]]
    reading: NotRequired[str]  # of a sheet's quotes, as found from the whole input
    width: NotRequired[int]  # of a sheet's header
    sources: NotRequired[dict[str, list[Any]]]  # of each file: size, time of change, and its checksum if it was read
    rows: NotRequired[int]
    unchecked: NotRequired[bool]  # it was cut by size, so its records are checked as it is extracted
    packed: NotRequired[bool]  # some of its files cannot be entered in the middle
    schema_from: NotRequired[str]  # a file or a dataset
    schema: NotRequired[str]  # where no one file has it
    constants: NotRequired[dict[str, Json]]  # of each file: the columns that its path gives
    int96_unit: NotRequired[str]


FILES, WHOLE = "files", "whole"
SHARD_SLOT = "\0"  # stands for a shard's number in a path


class ShardSet(TypedDict):
    """The shards of one combination of a stage's other parameters."""

    name: str
    count: int
    merge: str | None
    output: NotRequired[str]  # its stage's, filled in, with `SHARD_SLOT` for $shard
    into_folder: NotRequired[bool]  # its `merge` was written with a / at the end
    header: NotRequired[bool]  # as its stage has it. Here, another value has it merged again
    inputs: list[list[Any]]  # path, size and time of change
    outputs: str
    order: NotRequired[int]  # a checksum of which shard is in which place, where that can change


class TaskDetails(TypedDict, total=False):
    """What one task has beyond its id and its stage. A key that a stage has too overrides the stage's."""

    params: dict[str, str]  # those that are not in its id
    sampled: dict[str, str]  # a trial's values, once the sampler has chosen them
    columns: dict[str, str]  # a program's `params`. They only describe the task, so no result depends on them
    labels: dict[str, list[str]]  # more that `--only` can name
    literal: bool  # its parameters do not become variables
    run: str
    module: list[str]  # one of our own, with arguments, to run instead of a script
    wrap: list[str]
    wrap_values: dict[str, str]
    resources: Json
    retries: int
    allow_failure: bool
    task_dir: bool
    after: list[Any]  # the tasks that it needs: by id when it is added, by number in the journal
    keep: dict[str, str]  # named patterns of files in its folder, to list as outputs
    output: str
    output_required: bool
    export: str  # the user's path or URL for that output, by `shards.output`
    shard: list[int]  # its place, and how many there are. The number in its id differs if shards are `incremental`
    set: int
    layout: int  # a checksum of how its input was cut
    piece: InputSplit
    workload: Json  # what an importer has to say of it in `plan --json`
    revision: int  # of its stage's spec, where it keeps an earlier one
    spec: str  # the keys of its stage that it has otherwise, as JSON
    call: list[int]  # where a Python call is in its session's file of calls: offset and length
    shared: list[str]  # the files that hold that call's large parts, where the site must be sent them
    given: str  # a digest of a named call's arguments
    function: int  # a checksum of its code
    variables: list[str]  # that its code, or its settings, read


@struct
class Stage:
    """A stage's keys, checked and with defaults applied. docs/reference/keys.md explains them."""

    name: str
    run: str = ""
    body: Body = field(default_factory=Script)
    setup: str = ""
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    wrap: list[str] = field(default_factory=list)
    # Products to join. An axis is a list of values, or {"range" | "glob" | "lines": ..., "where": ...}.
    matrix: list[dict[str, Any]] = field(default_factory=list)
    exclude: list[dict[str, list[str]]] = field(default_factory=list)
    table: str | None = None
    table_keys: TableKeys | None = None
    key: list[str] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    # `resources` and `profile` as typed, when they name parameters and so differ between tasks.
    sizing: Json | None = None
    launch: str = "per_node"
    retries: int = 0
    infra_retries: int = 8
    rules: list[Rule] = field(default_factory=list)
    flaky: Flaky | None = None
    stall: Stall | None = None
    checkpoint: Checkpoint | None = None
    service: ServiceKeys | None = None
    search: Search | None = None
    ranked_by: list[str] | None = None  # the metrics that its `search`, or another stage's `best`, names
    outputs: list[str] = field(default_factory=list)
    inputs: list[str] | None = None
    untracked: list[str] | None = None
    products: list[str] | None = None  # patterns of the run's own files among its `inputs`, which do not count
    shards: Shards | None = None
    upstream: Upstream | None = None
    feeds_shards: bool = False  # another stage's shards are `from` it
    code: str | None = None  # the digest of its recipe's frozen `code`
    code_inputs: list[str] | None = None  # those of its `inputs` that are programs in that code
    code_variables: list[str] | None = None  # the variables that its code reads
    task_dir: bool = False
    allow_failure: bool = False
    no_overlap: bool = False
    max_parallel: int | None = None
    not_before: float | None = None  # a time of day, from a batch script's --begin
    # Tasks given one by one, each with its own details, where there is no matrix.
    tasks: dict[str, TaskDetails] | None = None
    folder: str = "."
    where: dict[str, str] = field(default_factory=dict)  # "file:line" of its keys; "" is the stage itself

    @property
    def reads_files(self) -> bool:
        axes = [axis for product in self.matrix for axis in product.values() if isinstance(axis, dict)]
        return bool(
            self.table
            or (self.shards and self.shards.get("input"))
            or any(kind in axis for axis in axes for kind in FILE_AXES)
        )

    @property
    def is_late(self) -> bool:
        """Whether its tasks are known only once its needs are met."""
        return bool(self.needs) and (self.reads_files or bool(self.upstream and self.upstream["is_late"]))

    @property
    def stays_loaded(self) -> bool:
        """Whether a worker or a service lives on from one of its tasks to the next."""
        return self.body.keeps_workers or self.service is not None

    @property
    def watched_metric(self) -> str | None:
        """The one whose curve its agents report at once, since its tasks are pruned by it."""
        return self.search.goal.metric if self.search and self.search.prunes else None

    @property
    def follows_a_host(self) -> bool:
        return any(need.same_host for need in self.needs)

    @property
    def shards_from(self) -> str | None:
        return self.shards.get("from") if self.shards else None

    @property
    def shard_targets(self) -> dict[str, str]:
        """Its `merge` and its `output`, as typed."""
        return {key: str(value) for key, value in (self.shards or {}).items() if key in ("merge", "output")}

    @property
    def shards_may_change(self) -> bool:
        """Whether a shard whose input has changed runs again. In other stages such a change is refused."""
        return bool(self.shards and (self.shards.get("incremental") or self.shards.get("from")))

    def at(self, key: str = "") -> str:
        """How a message about one of its keys begins."""
        place = self.where.get(key) or self.where.get("")
        return (f"{place}: " if place else "") + (f"{self.name}.{key}" if key else self.name)

    def to_json(self) -> Json:
        plain = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        stored = {key: value for key, value in plain.items() if value is not None}
        stored |= {"search": self.search.to_json()} if self.search else {}
        return stored | {
            "body": self.body.to_json(),
            "resources": self.resources.to_json(),
            "needs": [need.to_json() for need in self.needs],
        }

    @classmethod
    def from_json(cls, data: Json) -> Stage:
        parts: Json = {
            "needs": list(map(Need.from_json, data["needs"])),
            "search": Search.from_json(data["search"]) if "search" in data else None,
            "resources": Resources.from_json(data["resources"]),
            "body": decode_body(data["body"]),
        }
        return cls(**_known_keys(cls, data) | parts)


@struct
class Site:
    """A site's keys, which docs/reference/keys.md explains, and what it said of itself when the run began."""

    name: str = "local"
    backend: str = "local"
    mode: str = "auto"
    nodes: int | None = None
    nodes_per_job: int = 1
    cpus: int | None = None
    time: float | None = None
    idle: float = 120
    lost_after: float = 90
    options: list[str] = field(default_factory=list)
    stages: dict[str, StageOverrides] = field(default_factory=dict)
    profiles: dict[str, Json] = field(default_factory=dict)
    setup: str = ""
    health: str | None = None
    health_timeout: float = 60
    gpu_checks: bool = True
    outage: float = DEFAULT_OUTAGE
    hosts: list[str] = field(default_factory=list)
    pass_env: list[str] = field(default_factory=list)
    python: str | None = None
    login: str | None = None  # None on that host itself, and so in every plan
    dir: str | None = None
    prepare: str | None = None
    wrap: list[str] = field(default_factory=list)
    platforms: list[str] = field(default_factory=list)
    artifacts: str | None = None
    notify: Notify | None = None
    allocation: str | None = None  # the Slurm job that `run` was typed in, when its nodes are used
    survey: Json = field(default_factory=dict)  # what the site said of its nodes when the run began
    routes: dict[str, list[str]] = field(default_factory=dict)  # by stage: the partitions that dry runs were sent to
    folder: str = "."  # what relative paths in `options` are from

    @property
    def is_local(self) -> bool:
        return self.backend == "local"

    @property
    def is_remote(self) -> bool:
        """Its hosts may see neither our files, our variables nor our keys, so they never take over."""
        return self.backend == "ssh"

    @property
    def is_batch(self) -> bool:
        """Its agents run in the jobs of a scheduler, on nodes that share a filesystem with us."""
        return not (self.is_local or self.is_remote)

    @property
    def beat(self) -> float:
        """Seconds between an agent's heartbeats."""
        return min(SLOWEST_BEAT, self.lost_after / BEATS_TO_BE_LOST)

    def is_same_place(self, other: Site) -> bool:
        """Whether agents that were started for the other can serve this one."""
        own = (self.backend, self.hosts, self.allocation, self.cpus)
        return own == (other.backend, other.hosts, other.allocation, other.cpus)


Filter = dict[str, list[str]]


@struct
class Plan:
    """One `outlast run`: what to run, where, and the flags it was given."""

    name: str
    stages: list[Stage]  # each after those it needs
    site: Site = field(default_factory=Site)
    session: str = ""
    only: Filter = field(default_factory=dict)
    redo: list[Filter] = field(default_factory=list)
    retry: Filter | None = None  # set by `outlast retry`
    retries_rejects: bool = False  # and by its --rejects
    keep_going: bool = False
    held_open: bool = False  # a Python program is adding tasks
    drill: bool = False
    is_ad_hoc: bool = False  # for `each` and `doctor`, which must reach even the nodes that are quarantined
    request: Json = field(default_factory=dict)  # how it was asked for, to be remembered by the next
    also: list[Filter] = field(default_factory=list)  # what `only` was before each edit, which stays chosen
    notify: list[Notify] = field(default_factory=list)  # those of its recipes
    environment: dict[str, str] | None = None  # salted digests of the command's variables. Format 1 had none
    changed: list[ChangedTasks] = field(default_factory=list)  # whose files the command found changed
    stale: str | None = None  # the user's answer: "rerun" or "keep"
    budget: dict[str, float] = field(default_factory=dict)  # seconds, under "cpu" and "gpu"

    @property
    def has_a_search(self) -> bool:
        return any(stage.search for stage in self.stages)

    @property
    def is_fresh(self) -> bool:
        """Whether it runs everything again."""
        return {} in self.redo and not self.only

    @property
    def may_want_gpus(self) -> bool:
        return any(stage.resources.gpus or stage.sizing or stage.tasks is not None for stage in self.stages)

    @property
    def listeners(self) -> list[Notify]:
        """With the site's, each with a folder."""
        if self.drill or self.is_ad_hoc:
            return []
        own = self.site.notify
        return [*self.notify, {"folder": self.stages[0].folder, **own}] if own and self.stages else self.notify

    def to_json(self) -> Json:
        plain = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        stages, changed = [stage.to_json() for stage in self.stages], [each.to_json() for each in self.changed]
        return plain | {"stages": stages, "site": asdict(self.site), "changed": changed}

    @classmethod
    def from_json(cls, data: Json) -> Plan:
        stages = [Stage.from_json(stage) for stage in data["stages"]]
        changed = [ChangedTasks.from_json(each) for each in data.get("changed", ())]
        site = Site(**_known_keys(Site, data["site"]))
        return cls(**{**_known_keys(cls, data), "stages": stages, "site": site, "changed": changed})


Tasks = Iterable[tuple[str, Optional[TaskDetails]]]  # by id


@struct
class Expansion:
    """A stage's tasks. `details` is sparse: most tasks are wholly described by their id and their stage."""

    ids: Sequence[str]
    details: dict[str, TaskDetails] = field(default_factory=dict)
    shard_sets: list[ShardSet] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def tasks(self) -> Tasks:
        return ((task_id, self.details.get(task_id)) for task_id in self.ids)


def _known_keys(kind: type[Any], data: Json) -> Json:
    """A stored plan may have keys that have been removed since."""
    return {entry.name: data[entry.name] for entry in fields(kind) if entry.name in data}


def full_params(task_id: str, details: TaskDetails | None) -> dict[str, str]:
    params = params_of(task_id)
    if not details:
        return params
    return params | details.get("params", {}) | details.get("sampled", {}) | details.get("columns", {})


def with_setup(setup: str, script: str) -> str:
    return f"{setup.rstrip()}\n{script}" if setup else script
