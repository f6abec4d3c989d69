"""What a run is asked to become."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...protocol.plan import Expansion, Plan
from ...protocol.provenance import ChangedTasks
from ..graph.selection import Choice


class Trigger(enum.Enum):
    """The occasions on which a plan is compared with the run."""

    START = enum.auto()  # `run` or `retry`, on a run that is not live
    EDIT = enum.auto()  # --now
    LISTING = enum.auto()  # a late stage's tasks are known, now that its needs are met
    ADD = enum.auto()  # a program adds tasks
    SUCCESS = enum.auto()  # of tasks that a `partial` need went without
    END = enum.auto()  # nothing is left to run, but files may have been edited meanwhile

    @property
    def is_of_the_whole_plan(self) -> bool:
        return self in (Trigger.START, Trigger.EDIT, Trigger.END)

    @property
    def has_read_the_files(self) -> bool:
        """Whether what was known of changed files before is out of date."""
        return self in (Trigger.START, Trigger.EDIT, Trigger.ADD)


@dataclass
class Proposal:
    """A plan, with all that had to be read from files in order to compare it with the run."""

    plan: Plan
    trigger: Trigger
    choices: dict[str, Choice] = field(default_factory=dict)  # what `--only` wants of each stage that it is about
    found: dict[str, Expansion] = field(default_factory=dict)  # the tasks of those stages, where they are known
    changed: Sequence[ChangedTasks] = ()  # whose files are not as they were
    succeeded: Sequence[int] = ()  # for `Trigger.SUCCESS`
    now: float = 0  # the time of day, which says how long running attempts have worked
