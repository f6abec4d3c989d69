"""A recipe's `budget`: the CPU and GPU time that a run's attempts may hold."""

from __future__ import annotations

from ...base.text import duration
from ..state.run import RunState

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


def exhausted(state: RunState, now: float) -> str | None:
    """The kind of time that is used up, if one is."""
    used = spent(state, now) if state.plan.budget else {}
    return next((kind for kind, seconds in state.plan.budget.items() if used[kind] >= seconds), None)


def describe(state: RunState, now: float) -> list[str]:
    used = spent(state, now) if state.plan.budget else {}
    return [
        f"{_hours(used[kind])} of {_hours(most)} of {kind.upper()} time" for kind, most in state.plan.budget.items()
    ]


def _hours(seconds: float) -> str:
    """Budgets are counted in hours, and not in days."""
    return f"{seconds / _HOUR:,.1f}".removesuffix(".0") + "h" if seconds >= 10 * _HOUR else duration(round(seconds))
