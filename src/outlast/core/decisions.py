"""What the engine gives out: facts for the journal, and commands to carry out once those are in it."""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple

from ..base.structs import struct
from ..protocol.backend import BackendCommand
from ..protocol.causes import EndKind, HealthCheck
from ..protocol.facts import Fact, Noted
from ..protocol.messages import ToAgent
from .graph.dependencies import Dependencies
from .state.apply import apply
from .state.records import AgentState
from .state.run import RunState


class Moment(NamedTuple):
    """When an event is handled."""

    wall: float  # the time of day, for facts
    steady: float  # for timers and silences. It never jumps, and stands still while the coordinator does


@struct(frozen=True)
class OpenChannel:
    """Make an agent's mailbox, if it has none, and introduce this coordinator."""

    agent: AgentState


@struct(frozen=True)
class DiscardChannel:
    """Remove the mailbox of an agent that will never start."""

    agent: AgentState


@struct(frozen=True)
class SendTasks:
    """Send these tasks' new attempts, as far as they are still assigned."""

    agents: list[AgentState]
    tasks: list[int]


@struct(frozen=True)
class SendMessage:
    """One that needs nothing added."""

    agent: AgentState
    message: ToAgent


@struct(frozen=True)
class GiveUp:
    """End the run as refused, quoting this agent's console between the problem and the remedy."""

    problem: str
    agent: AgentState
    remedy: str


@struct(frozen=True)
class HandOver:
    """Vacate the lease, for another coordinator to carry on."""


ChannelCommand = OpenChannel | DiscardChannel | SendTasks | SendMessage
Command = ChannelCommand | GiveUp | HandOver


@struct
class Decisions:
    """The answer to an event. The facts have been applied to the state already."""

    facts: list[Fact] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)  # for the coordinator
    backend: list[BackendCommand] = field(default_factory=list)


class RunMustEnd(Exception):
    """Raised inside the core, and turned by the engine into the run's end."""

    def __init__(self, kind: EndKind, message: str, unusable_nodes: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.unusable_nodes = unusable_nodes or {}


class Recorder:
    """What the parts of the core decide through, while an event is handled."""

    def __init__(self, state: RunState, dependencies: Dependencies) -> None:
        self.state = state
        self.now = Moment(0, 0)
        self._dependencies = dependencies
        self._decisions = Decisions()

    def record(self, fact: Fact) -> None:
        apply(self.state, fact)
        self._dependencies.notice(fact)
        self._decisions.facts.append(fact)

    def note(self, text: str, check: HealthCheck | None = None) -> None:
        """Tell the user, once."""
        if text not in self.state.notes:
            self.record(Noted(text, check))

    def issue(self, command: Command) -> None:
        self._decisions.commands.append(command)

    def tell_backend(self, command: BackendCommand) -> None:
        self._decisions.backend.append(command)

    def take(self) -> Decisions:
        decisions, self._decisions = self._decisions, Decisions()
        return decisions
