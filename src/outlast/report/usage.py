"""Cost: where the held CPUs and GPUs went, what was slow, and what to ask for next time."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from statistics import median

from ..base.io.records import Json
from ..base.text import megabytes
from ..core.state.records import FAILED
from ..store.attempts import AttemptRecord
from ..store.history import History
from .resumed import carried_on, seconds_resumed, total_seconds
from .tasks import accepted

SLOW_TASK, SLOW_NODE = 2.0, 1.5  # times the stage's median
DISCARDED = "discarded"  # beside the causes of lost time: a success that was redone, or was stale
_NOTICEABLE_SECONDS = 1.0
_FEWEST_TO_COMPARE = 3


def usage(history: History, tasks: list[int], is_whole_run: bool, is_live: bool) -> Json:
    successes: dict[str, list[AttemptRecord]] = defaultdict(list)
    for task in tasks:
        if success := accepted(history, task):
            successes[history.state.stage_of[task].spec.name].append(success)
    stragglers, slow_nodes = _slowness(history, successes)
    now = time.time() if is_live else _last_sign_of_life(history)
    return {
        "time": {kind: _time_split(history, tasks, kind, is_whole_run, now) for kind in ("cpu", "gpu")},
        "queued": _queued(history, now),
        "stragglers": stragglers,
        "slow_nodes": slow_nodes,
        "stages": [_fit(history, name, attempts) for name, attempts in successes.items()],
    }


def _last_sign_of_life(history: History) -> float:
    ends = (attempt.ended or 0 for task in range(len(history.state.ids)) for attempt in history.attempts(task)[-1:])
    return float(max([*ends, *(milestone.at for milestone in history.milestones)], default=0))


def _time_split(history: History, tasks: list[int], kind: str, is_whole_run: bool, now: float) -> Json:
    """Idle time belongs to no task, so it is unknown for a part of the run."""
    run_state, field = history.state, kind + "s"
    left_idle = 0.0  # by the tasks that held it
    useful, loading, running, lost = 0.0, 0.0, 0.0, defaultdict[str, float](float)
    for task in range(len(run_state.ids)) if is_whole_run else tasks:
        standing = _standing_seconds(history, task)
        for attempt in history.attempts(task):
            wall = max(0, now - attempt.started) if attempt.wall is None else attempt.wall
            width, kept = getattr(attempt.size, field) * attempt.size.nodes, standing.get(attempt.number, 0)
            if attempt.wall is None:
                running += wall * width
                continue
            width *= 1 - attempt.found.overlap / wall if wall else 1
            load = _loading_share(history, attempt) * wall if kept == wall else 0
            # Loading leaves a GPU idle too, and is counted as loading.
            unused = max(0, min(kept, attempt.found.gpu_idle) - load) if kind == "gpu" else 0
            useful, loading = useful + (kept - load - unused) * width, loading + load * width
            left_idle += unused * width
            if width and kept < wall:
                lost[attempt.cause.value if attempt.cause else DISCARDED] += (wall - kept) * width
    agents = (*run_state.agents.values(), *run_state.departed.values())
    spans = ((each.hello.clock, each.gone.at if each.gone else now, each.capacity) for each in agents if each.hello)
    busy = useful + loading + running + sum(lost.values())
    held = max(busy + left_idle, sum(max(0, end - start) * getattr(capacity, field) for start, end, capacity in spans))
    return {
        "held_seconds": round(held, 3) if is_whole_run else None,
        "useful_seconds": round(useful, 3),
        "loading_seconds": round(loading, 3),
        "running_seconds": round(running, 3),
        "idle_seconds": round(held - busy, 3) if is_whole_run else None,
        "idle_in_tasks_seconds": round(left_idle, 3),
        "lost_seconds": {cause: round(seconds, 3) for cause, seconds in sorted(lost.items())},
    }


def _standing_seconds(history: History, task: int) -> dict[int, float]:
    """By each attempt's number: how much of its work is part of the task's result, or will be."""
    state, attempts = history.state, history.attempts(task)
    if state.status[task] == FAILED or not attempts or attempts[-1].generation != state.generation.get(task, 0):
        return {}
    attempts = [each for each in attempts if each.generation == attempts[-1].generation]
    saved = (each for each in attempts if each.is_to_resume)
    is_lost = not state.has_result(task) and attempts[-1].wall is not None
    standing = {each.number: each.wall or 0 for each in (*saved, *carried_on(history, task)[: -1 if is_lost else None])}
    left = seconds_resumed(attempts[-1])  # which a `map` knows only in sum
    for earlier in attempts[:-1]:
        left -= standing.setdefault(earlier.number, max(0, min(left, earlier.wall or 0)))
    return standing


def _loading_share(history: History, attempt: AttemptRecord) -> float:
    """The share of an attempt's time, from 0 to 1, that its worker spent loading a model."""
    spec = history.state.stage_of[attempt.task].spec
    load = attempt.found.metrics.get("model_load_seconds") if spec.body.uses_worker or spec.service else None
    return min(1.0, float(load) / attempt.wall) if load and attempt.wall else 0


def _queued(history: History, now: float) -> Json:
    run_state = history.state
    agents = [*run_state.agents.values(), *(agent for agent in run_state.departed.values() if agent.up_at)]
    waits = list({agent.job: max(0, (agent.up_at or now) - agent.ordered_at) for agent in agents}.values())
    return {
        "allocations": len(waits),
        "total_seconds": round(sum(waits), 3),
        "longest_seconds": round(max(waits), 3) if waits else None,
    }


def _slowness(history: History, successes: dict[str, list[AttemptRecord]]) -> tuple[list[Json], list[Json]]:
    stragglers, ratios = list[Json](), defaultdict[str, list[float]](list)
    for attempts in successes.values():
        walls = [round((attempt.wall or 0) * (1 - _loading_share(history, attempt)), 4) for attempt in attempts]
        usual = median(walls)
        if len(attempts) < _FEWEST_TO_COMPARE or not usual:
            continue
        for attempt, wall in zip(attempts, walls, strict=True):
            ratios[attempt.node].append(wall / usual if abs(wall - usual) > _NOTICEABLE_SECONDS / 4 else 1)
            if wall > SLOW_TASK * usual and wall - usual > _NOTICEABLE_SECONDS:
                task = {"id": history.state.ids[attempt.task], "node": attempt.node, "runtime_seconds": wall}
                stragglers.append(task | {"times_median": round(wall / usual, 1)})
    slow = [
        {"node": node, "tasks": len(each), "times_median": round(median(each), 1)}
        for node, each in sorted(ratios.items())
        if len(ratios) > 1 and len(each) >= _FEWEST_TO_COMPARE and median(each) > SLOW_NODE
    ]
    return sorted(stragglers, key=lambda each: -each["times_median"])[:20], slow


def _fit(history: History, stage: str, attempts: list[AttemptRecord]) -> Json:
    """What a stage's successes asked for and used, and the `resources` to ask for next time."""
    asked = max((attempt.size for attempt in attempts), key=lambda size: (size.cpus, size.mem or 0))
    wall = sum((attempt.wall or 0) * attempt.size.nodes for attempt in attempts)
    cpus = sum(attempt.cpu or 0 for attempt in attempts) / wall if wall else None
    peak = max((attempt.peak_mb for attempt in attempts if attempt.peak_mb), default=None)
    longest = max(total_seconds(history, attempt.task) or 0 for attempt in attempts)
    advice = {
        "cpus": str(max(1, math.ceil((cpus or 0) - 0.15))),
        "mem": megabytes(math.ceil((peak or 0) * 1.25 / 64 + 0.01) * 64),
    }
    advice |= {
        key: str(getattr(asked, key))
        for key, usual in (("gpus", 0), ("gpu_type", None), ("nodes", 1))
        if getattr(asked, key) != usual
    }
    advice["time"] = f"{math.ceil(longest * 1.5 / 60) or 1}m"
    return {
        "stage": stage,
        "asked_cpus": asked.cpus,
        "used_cpus": None if cpus is None else round(cpus, 2),
        "asked_memory_mb": asked.mem,
        "peak_memory_mb": peak,
        "longest_seconds": longest,
        "resources": "resources: {" + ", ".join(f"{key}: {value}" for key, value in advice.items()) + "}",
    }
