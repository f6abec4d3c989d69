"""What follows a failed attempt: budgets, escalation and resuming."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..base.records import Json
from ..base.text import duration, megabytes, plural
from ..protocol.resources import Resources
from .ledger import Ledger
from .state import Failure, Trouble
from .topology import Topology

OWN, INFRA, RESUMES = "retries", "infra_retries", "max_resumes"
ALIKE_NODES = 3
MAX_FALSE_STARTS = 10
MAX_WHOLE_ALLOCATIONS = 3

# When ranks disagree, the first of these explains the others.
_PRECEDENCE = ("node_lost", "node_fault", "preempted", "oom", "timeout", "hang", "error", "bad_output", "transient")
_VARYING = re.compile(r"'[^']*'|\"[^\"]*\"|\S*/\S+|0x[0-9a-f]+|\b[0-9a-f]{8,}\b|\d+(?:\.\d+)?")


def likeness(result: Json, params: Mapping[str, str], node: str) -> str:
    """Equal for failures that look alike, whatever their task, node and time."""
    line = result.get("line") or "".join(result.get("tail", [])[-1:])
    if result["cause"] not in ("error", "transient", "node_fault"):
        line = ""
    for value in sorted([*params.values(), node], key=len, reverse=True):
        if value and value in line:
            line = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "#", line)
    return f"{result['cause']}:{result.get('exit')}:{_VARYING.sub('#', line)[:160]}"


def leading_rank(results: dict[str, Json]) -> str | None:
    """The agent whose result explains a task on several nodes, or None if all of them succeeded."""
    if any(result.get("done") for result in results.values()):
        results = {agent: result for agent, result in results.items() if not result.get("resume") or result["exit"]}
    failed = [agent for agent, result in results.items() if result["cause"]]
    order = {cause: place for place, cause in enumerate(_PRECEDENCE)}
    return min(failed, key=lambda agent: order.get(results[agent]["cause"], len(order)), default=None)


def next_step(ledger: Ledger, topology: Topology, task: int, size: Resources, failure: Json) -> Json:
    """The decision: `again`, the `budget` that pays, and the reason in words as `next`."""
    trouble = ledger.troubles.get(task) or Trouble()
    stage, cause = ledger.stage_of[task].spec, failure["cause"]
    alike = [earlier for earlier in trouble.failures if earlier.likeness == failure["likeness"]]
    node_count = len(topology.eligible(stage, size))
    elsewhere = {"avoid": sorted(trouble.avoid | {failure["node"]})}

    if cause == "cancelled":
        return _free("it runs again at the next `outlast run`")
    if cause == "not_started":
        if len(alike) >= MAX_FALSE_STARTS:
            return _give_up(f"it could not be started {len(alike) + 1} times")
        return _free("again") | elsewhere | {"delay": _backoff(alike)}
    if cause == "preempted":
        outgrown = sum(earlier.whole_allocation for earlier in trouble.failures) + 1
        if failure.get("whole_allocation") and outgrown >= MAX_WHOLE_ALLOCATIONS:
            return _give_up(
                f"it outlasted {outgrown} whole allocations. Raise the site's `time`, or give the stage a `checkpoint`"
            )
        return _free("it resumes" if failure.get("resume") else "again, at no cost")
    if failure.get("resume") and stage.checkpoint:
        step = _spend(trouble, RESUMES, stage.checkpoint["max_resumes"])
        return step | {"resumes": True}
    if grown := _escalate(ledger, topology, task, size, cause):
        more = f"{megabytes(grown.mem or 0)} of memory" if cause == "oom" else duration(grown.time or 0)
        return _free(f"again with {more}, at no cost") | {"grown": grown.to_json()}
    if failure.get("hint") == "final":
        return _give_up("no retry can mend this")
    if failure.get("hint") == "either" and not alike and node_count > 1 and stage.infra_retries:
        return _spend(trouble, INFRA, stage.infra_retries) | elsewhere | {"cause": "transient", "insist": True}

    own = _spend(trouble, OWN, ledger.setting(task, "retries")) | elsewhere | {"insist": failure["once"]}
    if cause not in ("hang", "transient", "node_fault", "node_lost"):
        return own
    nodes = {earlier.node for earlier in alike} | {failure["node"]}
    if cause != "node_lost" and len(alike) >= 2 and len(nodes) >= max(2, min(ALIKE_NODES, node_count)):
        return own if own["again"] else _give_up(f"it failed alike on {len(nodes)} nodes, so the fault is its own")
    step = _spend(trouble, INFRA, stage.infra_retries) | elsewhere | {"insist": cause != "node_lost"}
    return step | {"delay": _backoff(alike)} if cause == "transient" else step


def _free(text: str) -> Json:
    return {"again": True, "budget": None, "next": text}


def _give_up(text: str) -> Json:
    return {"again": False, "budget": None, "next": f"given up: {text}"}


def _spend(trouble: Trouble, budget: str, allowed: int) -> Json:
    spent = trouble.spent(budget) + 1
    if spent > allowed:
        return _give_up(f"`{budget}: {allowed}` allows {plural(allowed + 1, 'attempt')}") | {"budget": budget}
    return {"again": True, "budget": budget, "next": f"again ({spent} of `{budget}: {allowed}`)"}


def _backoff(alike: list[Failure]) -> float:
    return min(0.25 * 2.0 ** len(alike), 30)


def _escalate(ledger: Ledger, topology: Topology, task: int, size: Resources, cause: str) -> Resources | None:
    """Twice what this attempt had, within the task's and the site's limits; or what the stage has learned since."""
    learned = ledger.size(task)
    most_mem, most_time = topology.ceiling(ledger.stage_of[task].spec, size)
    if cause == "oom" and size.mem and size.max_mem:
        mem = max(min(size.mem * 2, size.max_mem, most_mem or size.max_mem), learned.mem or 0)
        return learned._replace(mem=mem) if mem > size.mem else None
    if cause == "timeout" and size.time and size.max_time:
        time = max(min(size.time * 2, size.max_time, most_time or size.max_time), learned.time or 0)
        return learned._replace(time=time) if time > size.time else None
    return None
