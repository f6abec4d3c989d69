"""A task's metrics across the attempts that carried on from each other."""

from __future__ import annotations

from ...base.io.records import Json
from ...base.metrics import STEPS, Curve, is_number
from ...protocol.outcomes import Findings
from ...protocol.search import Goal


def goes_on_from(later: Findings, first_steps: dict[str, float]) -> bool:
    """Whether an attempt counts its steps on from work that began at these, and not from the start again."""
    if not later.first_steps:  # format 1 did not keep them, so there steps prove nothing
        return not any(name in later.metrics for name in STEPS)
    return any(name not in first_steps or first > first_steps[name] for name, first in later.first_steps.items())


def joined(earlier: Findings, later: Findings) -> Findings:
    """Only their metrics, curves and first steps."""
    if not earlier.metrics:
        return Findings(later.metrics, curves=later.curves, first_steps=later.first_steps)
    old, new = _with_single_values(earlier), _with_single_values(later)
    curves = earlier.curves | later.curves | {key: _joined(old[key], new[key]) for key in old.keys() & new.keys()}
    return Findings(
        earlier.metrics | later.metrics, curves=curves, first_steps=earlier.first_steps or later.first_steps
    )


def peak_of(found: Findings, goal: Goal) -> float | None:
    """The best value that it has had."""
    if curve := found.curves.get(goal.metric):
        return curve["low"] if goal.is_lowest else curve["high"]
    last = found.metrics.get(goal.metric)
    return last if is_number(last) else None


def metrics_at_peak(found: Findings, goal: Goal) -> Json:
    """The other metrics as they were at that step. One that may have varied, and is not known for then, is left out.

    The goal's own metric keeps its last value.
    """
    if (curve := found.curves.get(goal.metric)) is None:  # it had only one value
        return found.metrics
    then = curve.get("at_low", {}) if goal.is_lowest else curve.get("at_high", {})
    numbers = {key for key, value in found.metrics.items() if is_number(value)}
    steady = numbers.difference(found.curves, STEPS) | {goal.metric}
    return {key: then.get(key, value) for key, value in found.metrics.items() if key in then or key in steady}


def _with_single_values(found: Findings) -> dict[str, Curve]:
    singles = (key for key, value in found.metrics.items() if is_number(value) and key not in STEPS)
    curves = {key: Curve(low=found.metrics[key], high=found.metrics[key], points=[]) for key in singles}
    for key, curve in curves.items():
        if key not in found.curves:
            curve["at_low"] = curve["at_high"] = {name: value for name, value in found.metrics.items() if name != key}
    return curves | found.curves


def _joined(old: Curve, new: Curve) -> Curve:
    # Steps that start again from the beginning were only counted, and not reported.
    restarts = old["points"] and new["points"] and new["points"][0][0] <= old["points"][0][0]
    shift = old["points"][-1][0] if restarts else 0
    points = [[step + shift, value] for step, value in new["points"]]
    kept = [point for point in old["points"] if not points or point[0] < points[0][0]]
    lowest, highest = new if new["low"] < old["low"] else old, new if new["high"] > old["high"] else old
    curve = Curve(low=lowest["low"], high=highest["high"], points=kept + points)
    if "at_low" in lowest:
        curve["at_low"] = lowest["at_low"]
    if "at_high" in highest:
        curve["at_high"] = highest["at_high"]
    return curve
