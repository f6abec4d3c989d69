"""A stage's `search`: what it looks for, and among which values. docs/reference/keys.md explains the keys."""

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple, Optional

from ..base.structs import struct
from .codec import Code, Record

TRIAL = "trial"  # the parameter that numbers a search's tasks
MAX_TRIALS = 10_000  # of one search. The sampler reads them all for each new one


class Goal(NamedTuple):
    """A metric, and which way it is better."""

    metric: str
    is_lowest: bool

    def rank(self, value: float) -> float:
        """The best value has the lowest."""
        return value if self.is_lowest else -value

    def describe(self) -> str:
        return f"{'lowest' if self.is_lowest else 'highest'} {self.metric}"


class Scale(Code):
    """How a parameter's values are spread. These are the recipe's words."""

    LOG = "log"
    UNIFORM = "uniform"
    INT = "int"
    CHOICES = "choices"


@struct
class Dimension(Record):
    """One parameter of a `space`. A range includes both of its ends."""

    name: str
    scale: Scale
    low: float = 0
    high: float = 0
    choices: list[str] = field(default_factory=list)

    def holds(self, value: str) -> bool:
        if self.scale is Scale.CHOICES:
            return value in self.choices
        try:
            return self.low <= (int(value) if self.scale is Scale.INT else float(value)) <= self.high
        except ValueError:
            return False


@struct
class Search(Record):
    """Its tasks are listed like any others, and each is given its values just before it starts."""

    goal: Goal
    trials: int
    space: list[Dimension]
    sampler: str = "tpe"
    prune: str = "none"
    seed: Optional[int] = None

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.space]

    @property
    def prunes(self) -> bool:
        return self.prune != "none"

    def holds(self, values: Mapping[str, str]) -> bool:
        """Whether a trial with these values could be drawn from its space."""
        return values.keys() == set(self.names) and all(each.holds(values[each.name]) for each in self.space)


class Best(NamedTuple):
    """A need's `best`."""

    goal: Goal
    top: int = 1
    peak: bool = False


class TrialState(Code):
    """As the sampler is told it."""

    RUNNING = "running"  # or waiting to resume
    COMPLETE = "complete"
    PRUNED = "pruned"
    FAILED = "failed"  # by its own fault, so values like its own are to be avoided
    UNUSABLE = "unusable"  # it says nothing of its values, as when its nodes kept failing


class Trial(NamedTuple):
    """What the sampler and the pruner know of a task."""

    task: int
    attempt: int
    values: dict[str, str]
    state: TrialState
    value: Optional[float]  # the last; the worst there is if that was not finite
    points: list[list[float]]  # of its curve
    diverged_at: Optional[float] = None  # the step of its last value, if that was not finite
    may_be_pruned: bool = False


class Draw(NamedTuple):
    """What sets one trial's random numbers apart from another's."""

    number: int
    generation: int


class Question(NamedTuple):
    """About one search: that of one combination of a stage's other parameters."""

    stage: str
    combination: str
    search: Search
    trials: list[Trial]
    unsampled: dict[int, Draw]  # by task


class Answer(NamedTuple):
    """To a `Question`."""

    sampled: dict[int, dict[str, str]]  # by task
    hopeless: list[tuple[int, int]]  # task and attempt
