"""Where in a run a fault goes: which node of which attempt, and which of its GPUs."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from ..base.text import some_of
from ..core.scheduling.topology import Topology
from ..core.state.records import AgentState, Assignment
from ..core.state.run import RunState
from ..protocol.causes import FaultKind
from ..protocol.plan import Stage
from .faults import Fault, Settings


class Spot(NamedTuple):
    """An agent, and for a DCGM error the GPU, by the id that the task sees."""

    agent: AgentState
    gpu: str | None


class Aim:
    """Keeps to `--node` and `--gpu`. Only what one of the drill's own attempts holds is ever chosen."""

    def __init__(self, fault: Fault, settings: Settings) -> None:
        self._kind, self._node = fault.kind, settings.node
        self._gpu = settings.gpu if fault.kind is FaultKind.DCGM else None

    def pinned(self, stage: Stage, topology: Topology) -> Stage:
        """The stage, made to run on `--node` if it can. The drill lifts that before it injects."""
        size = stage.resources
        if not self._node or size.host or size.nodes > 1 or self._node not in topology.eligible(stage, size):
            return stage
        return dataclasses.replace(stage, resources=size._replace(host=self._node))

    def spot_in(self, state: RunState, task: int) -> Spot | None:
        assignment = state.assigned[task]
        # The last rank, so that its peers must be stopped too; but only the first is watched for a stall.
        is_first = self._kind is FaultKind.HANG_TASK or (
            self._kind is FaultKind.KILL_TASK and state.stage_of[task].spec.launch == "head"
        )
        for agent in assignment.agents[:1] if is_first else reversed(assignment.agents):
            if self._node not in (None, agent.node):
                continue
            if self._kind is not FaultKind.DCGM:
                return Spot(agent, None)
            if gpus := [gpu for gpu, number in _gpus(assignment, agent).items() if self._gpu in (None, number)]:
                return Spot(agent, gpus[0])
        return None

    def why_it_misses(self, state: RunState) -> str:
        wanted = " of ".join(filter(None, [self._gpu and f"GPU {self._gpu}", self._node])) or "a GPU"
        held = [
            agent.node + (f" (GPU {', '.join(numbers)})" if (numbers := _gpus(assignment, agent).values()) else "")
            for assignment in state.assigned.values()
            for agent in assignment.agents
        ]
        return f"no task that this fault suits has {wanted}; the workload runs on {some_of(sorted(set(held)), 8)}"


def _gpus(assignment: Assignment, agent: AgentState) -> dict[str, str]:
    """The node's own number for each id."""
    numbers = agent.hello.gpus if agent.hello else {}
    return {gpu: numbers.get(gpu, gpu) for gpu in (assignment.gpus or {}).get(agent.id, ())}
