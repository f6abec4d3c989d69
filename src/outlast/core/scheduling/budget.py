"""A recipe's `budget`: the CPU and GPU time that a run's attempts may hold."""

from __future__ import annotations

from ...base.text import duration
from ..state.run import RunState

NOTHING_RUNS_AGAIN = "The `budget` is spent, so no result is replaced. Raise it, or start over with --fresh."
_HOUR = 3600


def spent(state: RunState, now: float) -> dict[str, float]:
    """Seconds, with what running attempts have held so far. One that nobody has heard of may be long dead."""
    total = dict(state.spent)
    for each in state.assigned.values():
        if each.started is not None and each.agents[0].in_step:
            seconds = max(0, now - each.started) * each.size.nodes
            total["cpu"] += seconds * each.size.cpus
            total["gpu"] += seconds * each.size.gpus
    return total


def is_exhausted(state: RunState, budget: dict[str, float], now: float) -> bool:
    used = spent(state, now) if budget else {}
    return any(used[kind] >= seconds for kind, seconds in budget.items())


def describe(state: RunState, now: float) -> list[str]:
    used = spent(state, now) if state.plan.budget else {}
    return [
        f"{_hours(used[kind])} of {_hours(most)} of {kind.upper()} time" for kind, most in state.plan.budget.items()
    ]


def _hours(seconds: float) -> str:
    """Budgets are counted in hours, and not in days."""
    return f"{seconds / _HOUR:,.1f}".removesuffix(".0") + "h" if seconds >= 10 * _HOUR else duration(round(seconds))
