"""One job of the batch scheduler, from its submission to its end."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ....protocol.backend import JobPhase, JobStatus
from ....protocol.facts import JobOrdered
from ...state.records import AgentState, JobState


class AllocationState(enum.Enum):
    """It only moves down this list, except that an edit can undo DRAINING."""

    SUBMITTING = enum.auto()  # it is in the journal; the scheduler may or may not have it
    PENDING = enum.auto()  # the scheduler has it, and no agent has said hello yet
    RUNNING = enum.auto()
    DRAINING = enum.auto()  # it takes no new tasks, and is cancelled when idle
    ENDED = enum.auto()


class Spare(enum.Enum):
    """A job that waits behind stuck ones, for a chance that they cannot take. No task counts on it."""

    BACKFILL = enum.auto()  # it makes do with less time, and so may start in a gap
    WHOLE_NODE = enum.auto()  # in case one comes free


@dataclass(eq=False)
class Allocation:
    """The journal has its job and its agents. A new coordinator learns the rest again."""

    job: JobState
    every_agent: list[AgentState]
    excluded: tuple[str, ...]  # the nodes that it keeps off
    spare: Spare | None = None  # until it starts
    status: JobStatus | None = None  # at the last poll
    is_stuck: bool = False  # it waits for room, and a smaller or shorter job might not
    ends_at: float | None = None  # by the scheduler's word
    idle_since: float | None = None
    keeps_its_exclusions: bool = False  # the scheduler would not change them, since the last poll
    unusable: str = ""  # why it is to be cancelled, whatever the demand

    @property
    def order(self) -> JobOrdered:
        return self.job.order

    @property
    def agents(self) -> list[AgentState]:
        return [agent for agent in self.every_agent if not agent.gone]

    @property
    def state(self) -> AllocationState:
        if not (agents := self.agents):
            return AllocationState.ENDED
        if agents[0].is_draining:
            return AllocationState.DRAINING
        if self.has_started:
            return AllocationState.RUNNING
        return AllocationState.PENDING if self.job.id else AllocationState.SUBMITTING

    @property
    def has_started(self) -> bool:
        return any(agent.up_at is not None for agent in self.every_agent)

    @property
    def is_silent(self) -> bool:
        """Whether some agent of it has yet to be heard at all. One is heard while it checks its node, before hello."""
        return any(agent.heard_at is None for agent in self.agents)

    @property
    def is_queued(self) -> bool:
        """By the last poll."""
        return self.status is not None and self.status.phase is JobPhase.PENDING

    @property
    def is_busy(self) -> bool:
        return any(agent.tasks for agent in self.every_agent)
