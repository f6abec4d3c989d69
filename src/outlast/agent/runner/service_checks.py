"""What becomes of an attempt whose service has failed, or may have."""

from __future__ import annotations

import dataclasses

from ...base.text import last_lines
from ...protocol.causes import Cause, Reason
from ...protocol.outcomes import Diagnosis
from ..attempts.attempt import Attempt
from . import diagnosis

LINES_SHOWN = 40  # of a service's log, in that of the attempt
WAIT_IF_UNWANTED = 2.0  # for a last probe, once the attempt has been told to stop


def of_a_failed_service(attempt: Attempt) -> Diagnosis | None:
    """Call it only until it has a verdict, since it sets the attempt's `service_notice`."""
    service = attempt.service
    if service is None or (failure := service.failure) is None:
        return None
    how = f" with {diagnosis.describe_exit(failure.code)}" if failure.code is not None else ""
    why = f"its service {failure.why}{how}"
    if failure.code is not None and not failure.was_ready:
        why += " before it was ready" + ". It must stay in the foreground" * (failure.code == 0)
    lines = last_lines(service.capture.tail, LINES_SHOWN)
    notice = f"outlast: {why}. {'Its log ends:' if lines else 'It printed nothing.'}"
    attempt.service_notice = "\n".join([notice, *lines, ""])
    found = dataclasses.replace(diagnosis.by_signature(1, service.capture.tail, bool(attempt.gpus)), why=why)
    if found.cause in (Cause.NODE_FAULT, Cause.OOM):
        return found
    if failure.was_ready:
        return Diagnosis(Cause.TRANSIENT, why, Reason.SERVICE_LOST)
    return found if found.cause is Cause.TRANSIENT else Diagnosis(Cause.ERROR, why, Reason.CANNOT_LOAD, found.line)


def awaits_a_probe(attempt: Attempt, ended_at: float, now: float) -> bool:
    """An attempt's own end says nothing until its service is known to have outlived it.

    A script may write down the errors that it got, and exit 0. A `map` that has succeeded is known not to have.
    """
    service, is_known_to_be_good = attempt.service, attempt.is_output_sound and attempt.code == 0
    if service is None or attempt.stopped_for or attempt.warned_for or is_known_to_be_good:
        return False
    if service.answered_at >= ended_at:
        return False
    service.probe_after(ended_at)
    is_out_of_time = now > ended_at + WAIT_IF_UNWANTED
    attempt.stopped_for = of_a_failed_service(attempt) or (attempt.unwanted_for if is_out_of_time else None)
    return attempt.stopped_for is None
