"""One result from the outcomes of a task's nodes."""

from __future__ import annotations

import dataclasses

from ...base import metrics
from ...base.io.records import Json
from ...protocol.causes import Cause
from ...protocol.outcomes import Findings, Outcome, Success

# When ranks disagree, the first of these explains the others.
_PRECEDENCE = (
    Cause.NODE_LOST,
    Cause.NODE_FAULT,
    Cause.PREEMPTED,
    Cause.OOM,
    Cause.TIMEOUT,
    Cause.HANG,
    Cause.ERROR,
    Cause.BAD_OUTPUT,
    Cause.TRANSIENT,
)


def leading_failure(outcomes: dict[str, Outcome]) -> str | None:
    """The agent whose outcome explains the attempt, or None if it succeeded."""
    is_done = any(outcome.printed_done for outcome in outcomes.values())
    failed = [agent for agent, outcome in outcomes.items() if _has_failed(outcome, is_done)]
    return min(failed, key=lambda agent: _precedence(outcomes[agent]), default=None)


def _has_failed(outcome: Outcome, is_done: bool) -> bool:
    """Once one rank has printed its `done` line, another that merely stopped on a warning has nothing to resume."""
    stopped_cleanly = outcome.diagnosis.resume and not outcome.exit_code
    return outcome.cause is not None and not (is_done and stopped_cleanly)


def _precedence(outcome: Outcome) -> tuple[int, bool]:
    """Among equal causes, a rank that ran the script has more to tell than one that only held its node."""
    place = _PRECEDENCE.index(outcome.cause) if outcome.cause in _PRECEDENCE else len(_PRECEDENCE)
    return place, outcome.exit_code is None


def with_metrics_of(first: Outcome, culprit: Outcome) -> Outcome:
    """Mostly only the first rank reports any, and they must not be lost because another has failed."""
    if culprit.findings.metrics or not first.findings.metrics:
        return culprit
    own = first.findings
    findings = dataclasses.replace(
        culprit.findings, metrics=own.metrics, curves=own.curves, first_steps=own.first_steps
    )
    return dataclasses.replace(culprit, findings=findings)


def joint_success(outcomes: list[Outcome]) -> Success:
    """The first rank's, with what the others used and reported. One that only held its node may have none."""
    parts = [outcome.success for outcome in outcomes if outcome.success]
    total: Json = {}
    curves: dict[str, metrics.Curve] = {}
    steps: dict[str, float] = {}
    for part in reversed(parts):
        if part.findings:
            metrics.fold(total, part.findings.metrics)
            curves |= part.findings.curves
            steps |= part.findings.first_steps
    first = parts[0]
    findings = first.findings
    if total:
        findings = dataclasses.replace(findings or Findings(), metrics=total, curves=curves, first_steps=steps)
    return first._replace(
        cpu=sum(part.cpu for part in parts),
        peak_mb=max(part.peak_mb or 0 for part in parts) or None,
        findings=findings,
    )
