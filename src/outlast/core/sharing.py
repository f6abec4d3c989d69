"""Room on an agent whose tasks share GPUs. What is free in all says too little, since no part spans two GPUs."""

from __future__ import annotations

from ..protocol.resources import Resources, gpu_to_share, parts_in
from .entities import AgentState
from .state import RunState


def gpu_slots(state: RunState, agent: AgentState, size: Resources) -> int:
    """Attempts that have started are where the agent has said. The others are put where it will put them."""
    loads: dict[str, float] = {}
    unplaced, whole = [], 0
    for assignment in (state.assigned[task] for task in sorted(agent.tasks)):
        if not assignment.size.shares_a_gpu:
            whole += int(assignment.size.gpus)
        elif gpus := (assignment.gpus or {}).get(agent.id):
            loads[gpus[0]] = loads.get(gpus[0], 0) + assignment.size.gpus
        else:
            unplaced.append(assignment.size.gpus)
    for part in unplaced:
        gpu = gpu_to_share(loads, part) or f"another {len(loads)}"
        loads[gpu] = loads.get(gpu, 0) + part
    empty = int(agent.capacity.gpus) - whole - len(loads)
    if empty < 0:
        return 0
    if not size.shares_a_gpu:
        return empty // int(size.gpus)
    return empty * parts_in(1, size.gpus) + sum(parts_in(1 - load, size.gpus) for load in loads.values())
