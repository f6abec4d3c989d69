"""The end of a run: stop what runs, give back every node, and check that it is gone."""

from __future__ import annotations

from ..protocol.backend import WoundDown
from ..protocol.causes import Cause, EndKind, StopKind
from ..protocol.facts import RunEnded
from ..protocol.messages import Departure
from .attempts import Attempts
from .decisions import Recorder
from .fleet import Fleet
from .provisioner import Provisioner

STOP_SECONDS = 15.0  # for agents to stop their tasks and say so


class WindingDown:
    """Takes a run from its end to `is_over`, in a bounded time. The first reason for ending is the one that stands."""

    def __init__(self, out: Recorder, attempts: Attempts, fleet: Fleet, provisioner: Provisioner) -> None:
        self._out, self._state = out, out.state
        self._attempts, self._fleet, self._provisioner = attempts, fleet, provisioner
        self._deadline: float | None = None
        self._has_released = False
        self.is_over = False
        self.may_have_left_something = False

    def begin(
        self, kind: EndKind, message: str, unusable_nodes: dict[str, str] | None = None, hurry: bool = False
    ) -> None:
        now = self._out.now
        if self._state.ending is None:
            self._out.record(RunEnded(kind, message, now.wall, unusable_nodes or {}))
        if self._deadline is None:
            self._deadline = now.steady + STOP_SECONDS
            for task in list(self._state.assigned):
                self._attempts.stop(task, StopKind.CANCEL)
        if hurry:
            self._deadline = now.steady

    def dismiss_agents(self) -> None:
        is_late = self._deadline is not None and self._out.now.steady >= self._deadline
        for agent in list(self._state.agents.values()):
            if is_late or not agent.tasks or self._provisioner.is_out_of_reach(agent):
                self._fleet.lose(agent, Departure(Cause.CANCELLED, "the run ended"), is_dead=not agent.tasks)

    def release_site(self) -> None:
        if not self._state.agents and not self._has_released:
            self._has_released = True
            self.is_over = not self._provisioner.wind_down()

    def finish(self, answer: WoundDown) -> None:
        for each in (answer, self._provisioner.leftovers()):
            self.may_have_left_something |= not each.is_confirmed
            if each.note:
                self._out.note(each.note)
        self.is_over = True
