"""The lists of nodes and of runs."""

from __future__ import annotations

import statistics
import time

from ..base.errors import OutlastError
from ..base.text import duration, megabytes
from ..client.finding import every_run
from ..client.liveness import Liveness
from ..core.state.records import AgentState
from ..core.state.run import RunState
from ..protocol.summary import Summary
from ..report.plain import counts_text
from .pictures import Row

NODE_COLUMNS = ["node", "state", "tasks", "CPUs", "GPUs", "GPU", "GPU memory", "ends in", "about"]
RUN_COLUMNS = ["run", "state", "site", "started", "about"]


def node_rows(state: RunState, summary: Summary) -> list[Row]:
    """Those that the run holds, those that it keeps off, and the jobs that it waits for."""
    by_node: dict[str, list[AgentState]] = {name: [] for name in state.node_history.out_of_service}
    for agent in (each for each in state.agents.values() if summary.is_live and each.up_at is not None):
        by_node.setdefault(agent.node, []).append(agent)
    rows = [_node_row(state, summary, name, agents) for name, agents in sorted(by_node.items())]
    for key, agents in state.agents_by_job().items() if summary.is_live else ():
        if all(agent.up_at is None for agent in agents):
            job, size = state.jobs[key], agents[0].capacity
            about = f"asked for {duration(max(0, round(time.time() - job.order.at)))} ago"
            name = agents[0].node or f"job {job.id or '(not submitted yet)'}"
            rows.append(Row(key, "waiting", [name, "waiting", "", str(size.cpus), f"{size.gpus:g}", "", "", "", about]))
    return rows


def _node_row(state: RunState, summary: Summary, name: str, agents: list[AgentState]) -> Row:
    sizes = [each.size for agent in agents for task in agent.tasks if (each := state.assigned[task]).started]
    use = [each for each in summary.gpus if each.node == name]
    loads = [each.gpu_util_pct for each in use if each.gpu_util_pct is not None]
    memory, gpus = sum(each.gpu_memory_mb or 0 for each in use), sum(agent.capacity.gpus for agent in agents)
    ends = [agent.deadline for agent in agents if agent.deadline]
    trouble = state.node_history.out_of_service.get(name)
    word = "running" if sizes or any(agent.tasks for agent in agents) else "idle"
    if trouble:
        word = "paused" if trouble.state.is_paused else "quarantined"
    sick = (f"GPU {gpu} is quarantined: {why}" for gpu, why in state.node_history.sick_gpus.get(name, {}).items())
    cells = [
        name,
        word,
        str(len(sizes)),
        f"{sum(size.cpus for size in sizes)}/{sum(agent.capacity.cpus for agent in agents)}",
        f"{sum(size.gpus for size in sizes):g}/{gpus:g}" if gpus else "",
        f"{statistics.fmean(loads):.0f}%" if loads else "",
        megabytes(memory) if memory else "",
        duration(max(0, round(max(ends) - time.time()))) if ends else "",
        "; ".join([*([trouble.why] if trouble else []), *sick]),
    ]
    return Row(name, word, cells)


def run_rows() -> list[Row]:
    """Live ones first, and then the latest."""
    found = []
    for run in every_run():
        try:
            summary = Liveness(run).summary()
        except (OutlastError, OSError) as error:
            found.append((True, 0.0, Row(run.path, "failed", [run.shown, "unreadable", "", "", str(error)])))
            continue
        started = f"{duration(max(0, round(time.time() - summary.began)))} ago" if summary.began else ""
        cells = [run.shown, str(summary.state), summary.site, started, counts_text(summary.counts)]
        found.append((not summary.is_live, -summary.began, Row(run.path, cells[1], cells)))
    return [row for _, _, row in sorted(found, key=lambda each: each[:2])]
