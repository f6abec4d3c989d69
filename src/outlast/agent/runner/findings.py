"""What an attempt that has ended has measured and reported, and what it was made from."""

from __future__ import annotations

import contextlib
import os

from ...base.metrics import MetricsReader, fold
from ...base.text import plural
from ...protocol.causes import Cause, Doubt
from ...protocol.outcomes import Diagnosis, Findings
from ...protocol.worker import MOST_DATA_FILES
from ..attempts.attempt import Attempt
from ..attempts.batch import BatchAttempt
from ..workers.attempt import WorkerAttempt


def measure(attempt: Attempt, ended_at: float, now: float) -> Findings | None:
    """Beyond time and memory. None for most attempts."""
    gpus, findings = attempt.usage.gpus, None
    if gpus and (gpus.mean_utilisation is not None or gpus.peak_memory_mb):
        findings = Findings(gpu_util=gpus.mean_utilisation, gpu_mem=gpus.peak_memory_mb or None)
        findings.gpu_idle = round(gpus.idle_seconds(ended_at), 3)
    if attempt.reporter:
        findings = findings or Findings()
        _take_metrics(attempt, attempt.reporter.reader, findings, now)
    if attempt.service:
        findings = findings or Findings()
        findings.service = attempt.service.name
        fold(findings.metrics, {"model_load_seconds": round(attempt.service_wait, 4)})
    if isinstance(attempt, BatchAttempt) and attempt.doubts:
        findings = findings or Findings()
        findings.doubts |= attempt.doubts
    return findings


def add_provenance(attempt: Attempt, verdict: Diagnosis | None, manifests: list[str], left_nothing: bool) -> None:
    """To its findings. `manifests` are the ids of its own."""
    # A file that appears while a task fails by itself is more likely the user's remedy than the task's work.
    is_own_error = verdict is not None and verdict.cause is Cause.ERROR
    written = attempt.sources.written if attempt.sources and not is_own_error else []
    is_afresh = attempt.files.is_afresh
    if isinstance(attempt, WorkerAttempt):
        written, is_afresh = written + attempt.take_written(), is_afresh or attempt.has_left_saved_rows_unused
    is_afresh &= attempt.work.extras.has_progress  # otherwise there is nothing to tell
    if manifests or written or left_nothing or is_afresh:
        findings = attempt.findings = attempt.findings or Findings()
        findings.manifests, findings.written = manifests, written
        findings.is_afresh, findings.left_nothing = is_afresh, left_nothing
        if isinstance(attempt, WorkerAttempt) and attempt.worker.reads.is_incomplete:
            findings.doubts[Doubt.MANY_FILES] = f"{MOST_DATA_FILES:,}"


def _take_metrics(attempt: Attempt, reader: MetricsReader, findings: Findings, now: float) -> None:
    with contextlib.suppress(OSError):
        os.unlink(attempt.files.metrics)
    findings.metrics, findings.curves, findings.first_steps = reader.total, reader.curves(), reader.first_steps
    if reader.odd:
        findings.doubts[Doubt.ODD_METRIC] = reader.odd
    if reader.bad_lines:
        findings.doubts[Doubt.UNREAD_METRICS] = plural(reader.bad_lines, "line")
        notice = (
            f"outlast: ignored {plural(reader.bad_lines, 'line')} in $OUTLAST_METRICS: each must be a JSON object\n"
        )
        attempt.capture.feed(notice.encode(), now)
