"""The records that a ledger is made of."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from ..base.records import Json
from ..protocol.plan import Stage
from ..protocol.resources import Capacity, Resources

WAITING, RUNNING, SUCCEEDED, FAILED, SKIPPED = range(5)
STATE_NAMES = ("waiting", "running", "succeeded", "failed", "skipped")

# A task that has left the recipe keeps its result but is not counted. One outside `--only` is counted but not run.
UNLISTED, LISTED, ACTIVE = range(3)

HEALTHY, PAUSED, SET_ASIDE = "healthy", "paused", "set_aside"

# Why an attempt is being stopped. After CANCEL a success already on its way still counts; after VOID none does.
# The last three are for the other ranks of a task on several nodes.
CANCEL, VOID, PEER_FAILED, PEER_WARNED, PEER_DONE = "cancel", "void", "peer_failed", "peer_warned", "peer_done"

# Positions in the row that reports a success. MORE is optional.
TASK, ATTEMPT, STARTED, WALL, CPU, PEAK_MB, LOG_AT, LOG_BYTES, MORE = range(9)


@dataclass(eq=False)
class StageState:
    spec: Stage
    digest: int = 0
    known: list[int] = field(default_factory=list)  # spans of every task that it has ever had
    members: array[int] = field(default_factory=lambda: array("I"))
    counts: list[int] = field(default_factory=lambda: [0] * len(STATE_NAMES))
    listed: bool = False  # its tasks have been read since the latest plan
    wanted: bool = True
    cut_off: bool = False  # something that all of it needs has failed
    error: Json | None = None
    halted: str | None = None
    shard_sets: list[Json] = field(default_factory=list)
    merged: bool = False
    learned: dict[Resources, Resources] = field(default_factory=dict)
    successes: int = 0
    mean_wall: float = 0
    longest_wall: float = 0

    @property
    def merges(self) -> bool:
        return any(shard_set.get("merge") for shard_set in self.shard_sets)

    @property
    def all_succeeded(self) -> bool:
        return self.listed and self.counts[SUCCEEDED] == len(self.members)

    @property
    def merge_is_due(self) -> bool:
        has_every_shard = len(self.members) == sum(shard_set["count"] for shard_set in self.shard_sets)
        return self.merges and self.all_succeeded and has_every_shard and not self.merged and not self.error


@dataclass(eq=False)
class Agent:
    id: str
    job: str  # the request that brought it; the agents of a wide job share one
    pool: str
    capacity: Capacity  # as ordered, and from its greeting on as found
    ordered_at: float
    once: bool = False  # takes one task, then leaves
    node: str = ""
    up_at: float | None = None
    ends_at: float | None = None
    hello: Json = field(default_factory=dict)
    gone: Json | None = None
    cursor: int = 0
    free: Capacity = field(default_factory=lambda: Capacity(0, 0, 0))
    tasks: set[int] = field(default_factory=set)
    used: bool = False
    idle_since: float = 0
    success_streak: int = 0
    # What this coordinator has heard from it. Never journalled.
    in_step: bool = False
    leaving: Json | None = None


@dataclass(eq=False, slots=True)
class Assignment:
    """An attempt that is with its agents, queued or running."""

    agents: tuple[Agent, ...]
    size: Resources
    started: float | None = None
    port: int | None = None
    stop: str | None = None
    ranks: dict[str, Json] | None = None  # results so far, by agent


@dataclass(eq=False)
class Failure:
    node: str
    cause: str
    likeness: str
    budget: str | None
    whole_allocation: bool = False


@dataclass(eq=False)
class Trouble:
    """A task's failures since it was last given a fresh budget."""

    failures: list[Failure] = field(default_factory=list)
    avoid: frozenset[str] = frozenset()
    insist: bool = False  # another node is worth asking the site for
    since: float = 0
    not_before: float = 0
    probing: str | None = None  # the node on trial
    lost_with: str | None = None  # the agent whose late success would still count
    fenced_by: set[str] = field(default_factory=set)  # silent agents that may still be running it
    last: Json = field(default_factory=dict)  # the failure that it was given up after
    group: tuple[str, str] | None = None

    def spent(self, budget: str) -> int:
        return sum(failure.budget == budget for failure in self.failures)


def to_spans(numbers: Iterable[int]) -> list[int]:
    """Runs of consecutive numbers, as start, stop, start, stop..."""
    spans: list[int] = []
    for number in numbers:
        if spans and spans[-1] == number:
            spans[-1] += 1
        else:
            spans += (number, number + 1)
    return spans


def ranges_of(spans: list[int]) -> Iterator[range]:
    return map(range, spans[::2], spans[1::2])


def from_spans(spans: list[int]) -> Iterator[int]:
    return chain.from_iterable(ranges_of(spans))
