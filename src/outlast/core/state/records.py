"""The records that a run's state is made of."""

from __future__ import annotations

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...protocol.causes import Budget, StopKind
from ...protocol.facts import AgentGone, AttemptFailed, JobOrdered, JobRequeued, StageFailed
from ...protocol.messages import Departure, GpuUse, Hello, HungPath, LiveMetrics, StageSpec, Unhealthy, WrittenOff
from ...protocol.outcomes import Outcome
from ...protocol.plan import ShardSet, Stage
from ...protocol.resources import Capacity, Resources
from .provenance import StageSettings
from .stage_history import AssignedAt, StageHistory

# A task's status and membership are a byte each, since there may be millions.
WAITING, RUNNING, SUCCEEDED, FAILED, SKIPPED, PRUNED = range(6)
STATUS_NAMES = ("waiting", "running", "succeeded", "failed", "skipped", "pruned")

# A task that has left the recipe keeps its result but is not counted. One outside `--only` is counted but not run.
UNLISTED, LISTED, ACTIVE = range(3)


class Export(NamedTuple):
    """A file of a stage's `output`, and whose output it holds. Attempt 0 stands for none that is known."""

    pattern: str
    task: int = 0
    attempt: int = 0


@dataclass(eq=False)
class StageState:
    """A stage across all the runs of a folder."""

    spec: Stage
    place: int = 0  # in the plan, where it comes after all that it needs
    revision: int = 0  # goes up whenever what its attempts are given changes
    settings: StageSettings = field(default_factory=StageSettings)
    former: dict[int, Stage] = field(default_factory=dict)  # the specs that edits have replaced, by revision
    variants: dict[str, Stage] = field(default_factory=dict)  # by the keys that some tasks have otherwise
    rejects: dict[int, Rejects] = field(default_factory=dict)  # the rows that each success rejected
    dropped: set[int] = field(default_factory=set)  # members that an edit has taken out of the recipe
    were_dropped: set[int] = field(default_factory=set)  # the same for earlier runs, until the stage is listed
    known: list[int] = field(default_factory=list)  # spans of every task that it has ever had
    members: array[int] = field(default_factory=lambda: array("I"))
    counts: list[int] = field(default_factory=lambda: [0] * len(STATUS_NAMES))  # of its members, by status
    listed: bool = False  # its tasks have been read since the latest plan
    wanted: bool = True  # False if the latest run passes it over
    unselected: int = 0  # tasks that the recipe names, and that a filter has kept from being members
    cut_off: bool = False  # something that all of it needs has failed
    error: StageFailed | None = None
    halted: str | None = None
    submissions: dict[str, int] = field(default_factory=dict)  # the latest of each name in an ArrayResubmitted
    shard_sets: list[ShardSet] = field(default_factory=list)
    merged: bool = False
    merged_at: int = 0  # the run's `handouts` when its targets were last merged
    last_handout: int = 0  # the same for when a task of it was last handed out
    merge_editors: list[str] = field(default_factory=list)  # later stages whose edit a new merge would undo
    merge_versions: dict[str, str] = field(default_factory=dict)  # of each target, as it was last merged
    exports: dict[str, Export] = field(default_factory=dict)  # by target: each file that its `output` has had
    unexported: set[int] = field(default_factory=set)  # its tasks whose latest success has yet to be written there
    learned: dict[Resources, Resources] = field(default_factory=dict)  # what each size has grown to
    assignments: int = 0  # how often tasks of it have been handed out
    successes: int = 0
    first_success_began: float = 0  # in any run
    mean_wall: float = 0
    longest_wall: float = 0
    longest_cut: float = 0  # that an attempt had run when its job was taken away
    fenced: set[int] = field(default_factory=set)  # its tasks that a silent agent may still be running
    history: StageHistory = field(default_factory=StageHistory)
    probes: set[int] | None = None  # while its breaker is open: the only tasks that may start. Never journalled
    is_early: bool = False  # its `not_before` has not come. Never journalled

    def begin_run(self) -> None:
        """Forget what holds for one `run` only."""
        self.listed, self.wanted, self.error, self.halted = False, True, None, None
        self.successes, self.mean_wall, self.longest_wall, self.longest_cut = 0, 0, 0, 0
        self.were_dropped |= self.dropped
        self.history, self.probes, self.dropped = StageHistory(), None, set()

    def is_revised_by(self, spec: Stage) -> bool:
        """Whether its attempts would be given something else."""
        is_resized = (self.spec.resources, self.spec.sizing) != (spec.resources, spec.sizing)
        return is_resized or StageSpec.of(self.spec) != StageSpec.of(spec)

    @property
    def merges(self) -> bool:
        """Or has an `output`. Either way, it is finished only once it is `merged`."""
        return self.has_a_merge or self.has_exports

    @property
    def has_a_merge(self) -> bool:
        return bool(self.shard_sets and self.shard_sets[0]["merge"])

    @property
    def has_exports(self) -> bool:
        return bool(self.shard_sets) and "output" in self.shard_sets[0]

    @property
    def written_targets(self) -> dict[str, str]:
        """As `merged_targets`, with the files of its `output`."""
        patterns = {shard_set.get("output") for shard_set in self.shard_sets} if self.merged else ()
        exported = (target for target, each in self.exports.items() if each.pattern in patterns)
        return self.merged_targets | {target: self.merge_versions.get(target, "") for target in exported}

    @property
    def merged_targets(self) -> dict[str, str]:
        """With the version of each, which is empty if none was recorded."""
        targets = filter(None, (shard_set["merge"] for shard_set in self.shard_sets if self.merged))
        return {target: self.merge_versions.get(target, "") for target in targets}

    @property
    def all_succeeded(self) -> bool:
        return self.listed and self.counts[SUCCEEDED] == len(self.members)

    @property
    def is_complete(self) -> bool:
        """Whether all of it has succeeded, but for trials that were pruned."""
        counts = self.counts
        is_all_pruned = counts[PRUNED] and not counts[SUCCEEDED]
        return self.listed and counts[SUCCEEDED] + counts[PRUNED] == len(self.members) and not is_all_pruned

    @property
    def merge_is_due(self) -> bool:
        has_every_shard = len(self.members) == sum(shard_set["count"] for shard_set in self.shard_sets)
        return self.merges and self.all_succeeded and has_every_shard and not self.merged and not self.error

    def variant(self, keys: str) -> Stage:
        """Its spec with these keys, which are JSON."""
        if keys not in self.variants:
            self.variants[keys] = replace(self.spec, **json.loads(keys))
        return self.variants[keys]

    def size_for(self, asked: Resources | None) -> Resources:
        """What a task gets that asked for this, or for nothing of its own."""
        size = asked or self.spec.resources
        if self.learned and self.spec.follows_a_host:
            return self.learned.get(size._replace(host=None), size)._replace(host=size.host)
        return self.learned.get(size, size) if self.learned else size

    def learn(self, asked: Resources | None, grown: Resources) -> None:
        size = asked or self.spec.resources
        self.learned[size._replace(host=None) if self.spec.follows_a_host else size] = grown


@dataclass(eq=False)
class JobState:
    """One order for agents. The agents of a wide job share one."""

    order: JobOrdered
    environment: int = 0  # of the command that its agents inherit from, as a place in `Provenances.environments`
    id: str | None = None  # the scheduler's
    cluster: str | None = None
    requeues: list[JobRequeued] = field(default_factory=list)


@dataclass(eq=False)
class AgentState:
    """An agent, from being ordered until after it has gone."""

    id: str
    job: str
    pool: str
    capacity: Capacity  # as ordered, and from its hello on as found, less what it cannot use
    ordered_at: float
    once: bool = False  # takes one task, then leaves
    node: str = ""
    up_at: float | None = None
    ends_at: float | None = None
    hello: Hello | None = None
    gone: AgentGone | None = None
    is_dead: bool = False  # none of its tasks can still be running
    cursor: int = 0  # the offset to which its outbox has been read
    free: Capacity = field(default_factory=lambda: Capacity(0, 0, 0))  # below zero when work is sent ahead
    tasks: set[int] = field(default_factory=set)
    used: bool = False  # it has been given a task
    has_shared_gpus: bool = False  # at any time
    success_streak: int = 0
    place: int | None = None  # among the run's `finishers`
    written_off: WrittenOff | None = None
    cpus: int | None = None  # where that has changed since its hello
    reserved_for: int | None = None  # the task that keeps its job, when that is requeued
    # What this coordinator has heard from it. Never journalled.
    heard_at: float | None = None  # on the steady clock; None until it has started
    wants_more_beside: set[int] = field(default_factory=set)  # its shards that are running out of rows
    in_step: bool = False  # it has told this coordinator what it holds, and so may be given work
    leaving: Departure | None = None
    unhealthy: Unhealthy | None = None  # its latest check, if that failed
    landed_on: str = ""  # its node, where that is known without a hello
    is_draining: bool = False  # it gets no more work: a larger job is to have its place, or there are too many
    is_irreplaceable: bool = False  # for now, since others would get its room
    must_not_gamble: bool = False  # its job is short, and tasks of unknown length may yet get a long one
    granted_until: float | None = None  # by the scheduler, where that is not `ends_at`
    gpu_use: Sequence[GpuUse] = ()  # as of its latest heartbeat
    hung_paths: Sequence[HungPath] = ()

    @property
    def deadline(self) -> float | None:
        return self.granted_until or self.ends_at


@dataclass(eq=False, slots=True)
class Assignment:
    """An attempt that is with its agents, queued or running. Later edits do not change what it runs."""

    agents: tuple[AgentState, ...]
    size: Resources
    revision: int  # of its task's spec
    digest: int  # of what its task has beyond its stage
    assigned_at: AssignedAt
    code: str  # the digest of its frozen code, or else the git commit
    settings: StageSettings
    script: str
    port: int | None = None
    values: dict[str, str] | None = None  # of a trial
    awaits_values: bool = False  # it keeps its room, and has not been sent to its agents
    started: float | None = None
    gpus: dict[str, list[str]] | None = None  # by agent
    stop: StopKind | None = None
    is_invalidated: bool = False  # its task runs again once it has ended
    is_superseded: bool = False  # its task has been started afresh already
    manifests: Sequence[str] = ()  # so far
    ranks: dict[str, Outcome] | None = None  # those that have ended, by agent
    rows: float = 0  # that it has reported so far. Never journalled
    live: LiveMetrics | None = None  # its metrics so far. Never journalled

    def gpus_on(self, agent: AgentState) -> tuple[str, ...]:
        """By the node's own numbers, where the agent has told those."""
        numbers = agent.hello.gpus if agent.hello else {}
        return tuple(numbers[gpu] for gpu in (self.gpus or {}).get(agent.id, ()) if gpu in numbers)

    def has_heard_from(self, agent: AgentState) -> bool:
        return self.ranks is not None and agent.id in self.ranks


@dataclass(eq=False)
class PastFailure:
    """As much of a failed attempt as later decisions need."""

    node: str
    fingerprint: str
    kind: str
    is_blamable: bool
    budget: Budget | None
    is_refunded: bool
    whole_allocation: bool  # it ran for all of a job that was as long as any can be
    saved: str | None
    suspects: Sequence[int]  # rows that failed, and are tried once more
    is_long: bool

    @classmethod
    def of(cls, fact: AttemptFailed) -> PastFailure:
        evidence, found = fact.evidence, fact.outcome.diagnosis
        judged = fact.kind, evidence.is_blamable, fact.decision.budget, evidence.is_excused
        return cls(
            fact.node, fact.fingerprint, *judged, found.whole_allocation, found.saved, found.suspects, evidence.is_long
        )


@dataclass(eq=False)
class RetryState:
    """A task's failures since it was last given a fresh budget."""

    failures: list[PastFailure] = field(default_factory=list)
    avoid: frozenset[str] = frozenset()
    needs_other_node: bool = False  # another node is worth asking the site for
    needs_own_gpu: bool = False  # the one that it shared was full
    since: float = 0
    not_before: float = 0
    probing: str | None = None  # the suspect node that it is a probe for
    probes: int = 0  # free tries that it has had
    returns_to: str | None = None  # the node on which it is to be tried once more
    outages: set[float] = field(default_factory=set)  # the start of each outage in which its failure was excused
    lost_with: str | None = None  # the agent whose late success would still count
    fenced_by: set[str] = field(default_factory=set)  # silent agents that may still be running it
    given_up_after: AttemptFailed | None = None
    keeps_job_of: str | None = None  # the agent whose job its next attempt is to have
    job_since: int = 0  # the attempt that first had that job
    resubmitted_by: int = 0  # the attempt in which its batch script last submitted itself again

    @property
    def script_goes_on(self) -> bool:
        """Whether its next attempt is a batch script that carries on from what it has saved, wherever that is."""
        return bool(self.job_since or self.resubmitted_by)

    def failures_on(self, node: str) -> int:
        return sum(failure.node == node for failure in self.failures)

    def spent(self, budget: Budget) -> int:
        return sum(failure.budget is budget for failure in self.failures)


@dataclass(frozen=True)
class FolderHost:
    """An SSH host on which a task has had its folder."""

    node: str
    is_shared: bool  # it sees the run folder, and so has no copy of its own


@dataclass(frozen=True)
class Rejects:
    """The rows that an accepted attempt rejected. Their file is in its agent's folder."""

    agent: str
    attempt: int
    count: int
    size: int


@dataclass(frozen=True)
class Unpublished:
    """An accepted attempt's output, still in its agent's folder."""

    agent: str
    attempt: int
    name: str
