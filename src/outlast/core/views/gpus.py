"""What running tasks make of their GPUs."""

from __future__ import annotations

from ...protocol.summary import TaskGpus
from ..state.run import RunState

MOST_TASKS = 1000  # so that the summary stays small


def live_gpus(state: RunState) -> list[TaskGpus]:
    """Those that have been idle for longest come first. A task on several nodes has an entry for each."""
    found = [
        TaskGpus(state.ids[use.task], agent.node, state.assigned[use.task].size.gpus, *use[1:])
        for agent in state.agents.values()
        for use in agent.gpu_use
        if use.task in agent.tasks
    ]
    return sorted(found, key=lambda each: (-each.idle_seconds, each.id, each.node))[:MOST_TASKS]
