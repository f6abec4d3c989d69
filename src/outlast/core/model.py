"""A checked recipe, frozen as plain data so that any coordinator can carry on from it."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from ..base.records import Json
from ..base.text import duration, megabytes, plural

# Where an axis's values come from, when they are read from files.
FILE_AXES = ("glob", "lines")


class Resources(NamedTuple):
    """What a task asks of each of its nodes. Memory is in MB, time in seconds."""

    cpus: int = 1
    mem: int | None = None
    gpus: int = 0
    gpu_type: str | None = None
    nodes: int = 1
    time: float | None = None
    host: str | None = None
    max_mem: int | None = None
    max_time: float | None = None

    def as_json(self) -> Json:
        return {key: value for key, value in self._asdict().items() if value is not None}

    def describe(self) -> str:
        parts = [plural(self.cpus, "CPU")]
        if self.mem:
            parts.append(f"{megabytes(self.mem)} of memory")
        if self.gpus:
            parts.append(plural(self.gpus, f"{self.gpu_type} GPU" if self.gpu_type else "GPU"))
        return (
            ", ".join(parts)
            + (f" on each of {self.nodes} nodes" if self.nodes > 1 else "")
            + (f" on {self.host}" if self.host else "")
            + (f" for {duration(self.time)}" if self.time else "")
        )


class Capacity(NamedTuple):
    """What a node, or an agent's share of one, has."""

    cpus: int
    mem: int
    gpus: int

    def holds(self, size: Resources) -> bool:
        return size.cpus <= self.cpus and (size.mem or 0) <= self.mem and size.gpus <= self.gpus

    def slots(self, size: Resources) -> int:
        """How many such tasks fit at once."""
        count = self.cpus // size.cpus
        if size.mem:
            count = min(count, self.mem // size.mem)
        if size.gpus:
            count = min(count, self.gpus // size.gpus)
        return max(count, 0)

    def less(self, size: Resources, count: int = 1) -> Capacity:
        return Capacity(
            self.cpus - size.cpus * count, self.mem - (size.mem or 0) * count, self.gpus - size.gpus * count
        )

    def describe(self) -> str:
        return f"{plural(self.cpus, 'CPU')}, {megabytes(self.mem)} of memory and {plural(self.gpus, 'GPU')}"


class Need(NamedTuple):
    stage: str
    same: tuple[str, ...] = ()


@dataclass
class Stage:
    name: str
    run: str = ""
    setup: str = ""
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    wrap: list[str] = field(default_factory=list)
    # Products to join. An axis is a list of values, or {"range" | "glob" | "lines": ..., "where": ...}.
    matrix: list[dict[str, Any]] = field(default_factory=list)
    exclude: list[dict[str, list[str]]] = field(default_factory=list)
    table: str | None = None
    key: list[str] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    resources: Resources = field(default_factory=Resources)
    # `resources` and `profile` as typed, when they name parameters and so differ between tasks.
    sizing: Json | None = None
    launch: str = "per_node"
    retries: int = 0
    infra_retries: int = 8
    rules: list[Json] = field(default_factory=list)
    stall: Json | None = None
    checkpoint: Json | None = None
    outputs: list[str] = field(default_factory=list)
    shards: Json | None = None
    task_dir: bool = False
    allow_failure: bool = False
    no_overlap: bool = False
    max_parallel: int | None = None
    # Tasks given one by one, each with its own details, where there is no matrix.
    tasks: dict[str, Json] | None = None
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
        return bool(self.needs) and self.reads_files

    @property
    def digest(self) -> int:
        return zlib.crc32(
            json.dumps([self.setup, self.run, self.env, self.wrap, self.workdir], sort_keys=True).encode()
        )

    def at(self, key: str = "") -> str:
        """How a message about one of its keys begins."""
        place = self.where.get(key) or self.where.get("")
        return (f"{place}: " if place else "") + (f"{self.name}.{key}" if key else self.name)

    def as_json(self) -> Json:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)} | {
            "resources": self.resources.as_json()
        }

    @classmethod
    def from_json(cls, data: Json) -> Stage:
        needs = [Need(stage, tuple(same)) for stage, same in data["needs"]]
        return cls(**{**data, "needs": needs, "resources": Resources(**data["resources"])})


@dataclass
class Site:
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
    stages: dict[str, Json] = field(default_factory=dict)
    profiles: dict[str, Json] = field(default_factory=dict)
    health: str | None = None
    health_timeout: float = 60
    hosts: list[str] = field(default_factory=list)
    pass_env: list[str] = field(default_factory=list)
    python: str | None = None
    wrap: list[str] = field(default_factory=list)
    platforms: list[str] = field(default_factory=list)
    artifacts: str | None = None
    allocation: str | None = None  # the Slurm job that `run` was typed in, when its nodes are used
    survey: Json = field(default_factory=dict)  # what the site said of its nodes when the run began
    folder: str = "."  # what relative paths in `options` are from


Filter = dict[str, list[str]]


@dataclass
class Plan:
    """One `outlast run`: what to run, where, and the flags it was given."""

    name: str
    stages: list[Stage]  # each after those it needs
    site: Site = field(default_factory=Site)
    session: str = ""
    only: Filter = field(default_factory=dict)
    redo: list[Filter] = field(default_factory=list)
    retry: Filter | None = None  # set by `outlast retry`
    keep_going: bool = False
    held_open: bool = False  # a Python program is adding tasks
    drill: bool = False
    is_errand: bool = False  # for `each` and `doctor`, which must reach even the nodes that are set aside
    request: Json = field(default_factory=dict)  # how it was asked for, to be remembered by the next

    def as_json(self) -> Json:
        plain = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return plain | {"stages": [stage.as_json() for stage in self.stages], "site": asdict(self.site)}

    @classmethod
    def from_json(cls, data: Json) -> Plan:
        stages = [Stage.from_json(stage) for stage in data["stages"]]
        return cls(**{**data, "stages": stages, "site": Site(**data["site"])})


@dataclass
class Expansion:
    """A stage's tasks. `details` is sparse: most tasks are wholly described by their id and their stage."""

    ids: list[str]
    details: dict[str, Json] = field(default_factory=dict)
    shard_sets: list[Json] = field(default_factory=list)
