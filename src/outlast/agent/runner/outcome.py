"""What an attempt whose processes have ended amounts to."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import itertools
import os
import shutil
import signal
import zlib

from ...base.io.records import bytes_in, make_folders
from ...base.io.retry import exists
from ...base.metrics import MetricsReader
from ...base.process.signals import SIGNALLED
from ...base.text import last_lines, megabytes, plural, some_of
from ...protocol.causes import Cause, Doubt, Reason
from ...protocol.outcomes import Diagnosis, Findings, LogPlace, Outcome, Success
from ...protocol.worker import MOST_DATA_FILES
from ..attempts.attempt import Attempt
from ..backlog import Backlog
from ..launch.places import untouched
from ..schedulers.registry import killed_a_step_for_memory
from ..workers.attempt import WorkerAttempt
from . import diagnosis

SIGKILLED = SIGNALLED + signal.SIGKILL
TIME_TO_BE_TOLD = 0.5  # an attempt that ends sooner after its warning may have had a handler all the same
_MOST_FILES, _SAMPLE_BYTES = 500, 16384  # of a task's folder, to tell whether it has changed
_TICKS = 10_000  # to a second, in the times of a success


def judge(attempt: Attempt, oom_kills: int, had_the_job_to_itself: bool) -> Diagnosis | None:
    """None for a success, else the cause and its evidence. Missing outputs are judged apart."""
    code, capture, rules = attempt.code, attempt.capture, attempt.spec.rules
    if attempt.verdict and attempt.verdict.cause:
        return attempt.verdict
    if attempt.warned and not (capture.is_done and code == 0):
        return _after_warning(attempt, attempt.warned)
    if attempt.verdict or attempt.disqualified:
        return attempt.disqualified
    if attempt.warned is None and (stopped := diagnosis.by_rule(rules, None, capture)):
        return stopped
    if code and (ruled := diagnosis.by_rule(rules, code, capture)):
        return ruled
    if starved := _lack_of_memory(attempt, oom_kills, had_the_job_to_itself):
        return starved
    if code:
        return diagnosis.by_signature(code, capture.tail, bool(attempt.gpus), attempt.spec.flaky)
    if attempt.work.stage.patterns.done and not capture.is_done and attempt.rank == 0:
        return Diagnosis(Cause.TIMEOUT, "it exited 0 without printing its `done` line", resume=True)
    return None


def _after_warning(attempt: Attempt, reason: Diagnosis) -> Diagnosis:
    verdict, name = dataclasses.replace(reason, resume=True), signal.Signals(attempt.warning_signal).name[3:]
    if attempt.told:
        return dataclasses.replace(verdict, why=f"{reason.why}; it was warned with {name}")
    if attempt.only_holds_the_node or (attempt.ended_at or 0) - attempt.warned_at < TIME_TO_BE_TOLD:
        return verdict
    why = f"{reason.why}; none of its processes handles {name}, so it got no warning"
    return dataclasses.replace(verdict, why=why, reason=Reason.UNHEARD)


def _lack_of_memory(attempt: Attempt, oom_kills: int, had_the_job_to_itself: bool) -> Diagnosis | None:
    tail, limit = attempt.capture.tail, attempt.work.size.mem
    if oom_kills > attempt.oom_kills_before and (
        attempt.code == SIGKILLED or had_the_job_to_itself or diagnosis.shows_killed_child(tail)
    ):
        return Diagnosis(Cause.OOM, "the kernel killed one of its processes for lack of memory")
    if tail and (scheduler := killed_a_step_for_memory(tail)):
        return Diagnosis(Cause.OOM, f"{scheduler} killed one of its steps for lack of memory")
    # This peak may be the kernel's, which counts mapped files, so an ordinary failure is not put down to it.
    if attempt.code == SIGKILLED and limit and attempt.peak_mb > limit:
        return over_memory(attempt.peak_mb, limit)
    return None


def over_memory(used: float, limit: int) -> Diagnosis:
    return Diagnosis(Cause.OOM, f"it used {megabytes(used)} of memory, and `mem` is {megabytes(limit)}")


def output_paths(attempt: Attempt) -> list[str]:
    return [os.path.join(attempt.folder, path) for path in (*attempt.declared_outputs, attempt.output) if path]


def _missing_outputs(attempt: Attempt) -> Diagnosis | None:
    is_required = attempt.work.extras.output_required
    if not (attempt.spec.outputs or is_required) or attempt.rank > 0:
        return None
    missing = [path for path in attempt.declared_outputs if not exists(os.path.join(attempt.folder, path))]
    if is_required and not exists(attempt.output):
        missing.append("$OUTLAST_OUTPUT")
    if missing:
        return Diagnosis(Cause.BAD_OUTPUT, f"it exited 0 but did not write {some_of(missing)}")
    if old := untouched(attempt.folder, attempt.old_outputs or {}):
        why = f"it exited 0 but left {some_of(old)} as it was before. A script that skips finished work can `touch` it"
        return Diagnosis(Cause.BAD_OUTPUT, why)
    return None


def measure(attempt: Attempt, now: float) -> Findings | None:
    """What was measured beyond time and memory. None for most attempts."""
    if not (attempt.reporter or attempt.gpu_samples or attempt.gpu_memory_mb):
        return None
    findings = Findings(gpu_mem=attempt.gpu_memory_mb or None)
    if attempt.gpu_samples:
        findings.gpu_util = round(attempt.gpu_utilisation, 1)
    if attempt.reporter:
        _take_metrics(attempt, attempt.reporter.reader, findings, now)
    return findings


def add_provenance(attempt: Attempt, verdict: Diagnosis | None, manifests: list[str]) -> None:
    """To its findings. `manifests` are the ids of its own."""
    # A file that appears while a task fails by itself is more likely the user's remedy than the task's work.
    is_own_error = verdict is not None and verdict.cause is Cause.ERROR
    written = attempt.sources.written if attempt.sources and not is_own_error else []
    may_have_saved = attempt.spec.checkpoint and attempt.has_started  # perhaps elsewhere than in its folder
    left_nothing = bool(verdict and attempt.task_dir and not may_have_saved and attempt.has_an_empty_folder())
    is_afresh = attempt.is_afresh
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
        os.unlink(attempt.metrics)
    findings.metrics, findings.curves, findings.first_steps = reader.total, reader.curves(), reader.first_steps
    if reader.odd:
        findings.doubts[Doubt.ODD_METRIC] = reader.odd
    if reader.bad_lines:
        findings.doubts[Doubt.UNREAD_METRICS] = plural(reader.bad_lines, "line")
        notice = (
            f"outlast: ignored {plural(reader.bad_lines, 'line')} in $OUTLAST_METRICS: each must be a JSON object\n"
        )
        attempt.capture.feed(notice.encode(), now)


def collect_outputs(attempt: Attempt, backlog: Backlog) -> Diagnosis | None:
    """Hand over what a successful attempt has written, or say what is missing. After an OSError, call it again."""
    if not attempt.has_its_outputs:
        if missing := _missing_outputs(attempt):
            backlog.check()
            return missing
        attempt.has_its_outputs = True
    if attempt.output or attempt.work.extras.keep:
        attempt.findings = attempt.findings or Findings()
        _hand_over(attempt, backlog, attempt.findings)
    return None


def _hand_over(attempt: Attempt, backlog: Backlog, findings: Findings) -> None:
    """Move its output to where the coordinator will look, and add what it left to `findings`."""
    target = backlog.folder.output(attempt.name)
    if attempt.output and attempt.rank == 0:
        if exists(attempt.output):
            _check_readable(attempt.output)
            make_folders(os.path.dirname(target))
            os.rename(attempt.output, target)
        if exists(target):
            findings.output_bytes, findings.output = bytes_in(target), attempt.output_name
    if isinstance(attempt, WorkerAttempt) and attempt.reply and attempt.reply.rejects:
        findings.rejects = attempt.reply.rejects
        if exists(attempt.rejects):
            os.rename(attempt.rejects, backlog.folder.rejects(attempt.name))
        findings.rejects_bytes = bytes_in(backlog.folder.rejects(attempt.name))
    for name, pattern in attempt.work.extras.keep.items():
        if paths := sorted(glob.glob(os.path.join(glob.escape(attempt.task_dir), pattern))):
            findings.kept[name] = paths
    backlog.check()


def _check_readable(path: str) -> None:
    """Or it could be neither merged nor sent back over SSH."""

    def fail(error: OSError) -> None:
        raise error

    levels = os.walk(path, onerror=fail) if os.path.isdir(path) else ()
    inside = (os.path.join(top, name) for top, folders, files in levels for name in folders + files)
    for each in itertools.chain([path], inside):
        if not os.access(each, os.R_OK):
            os.close(os.open(each, os.O_RDONLY | os.O_NONBLOCK))  # which says why not


def with_what_it_saved(attempt: Attempt, verdict: Diagnosis) -> Diagnosis:
    """By content, since a task that gets nowhere may well save the same again. Large files are only sampled."""
    paths = (os.path.join(top, name) for top, _, files in os.walk(attempt.task_dir) for name in files)
    digest = 0
    for path in sorted(itertools.islice(paths, _MOST_FILES)):
        digest = zlib.crc32(os.fsencode(path), digest)
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                file.seek(offset)
                digest = zlib.crc32(b"%d %b" % (size, file.read(_SAMPLE_BYTES)), digest)
    return dataclasses.replace(verdict, saved=f"{digest:08x}" if digest else "")


def clean_up(attempt: Attempt) -> None:
    for path in (attempt.input, attempt.output):
        if path:
            shutil.rmtree(os.path.dirname(path), ignore_errors=True)
    if attempt.script_file:
        with contextlib.suppress(OSError):
            os.unlink(attempt.script_file)
    if attempt.upload:
        shutil.rmtree(attempt.upload, ignore_errors=True)


def success(attempt: Attempt, wall: float, log: LogPlace, findings: Findings | None) -> Success:
    # Several times quicker than `round(wall, 4)`, which goes by way of decimal text.
    wall, cpu = round(wall * _TICKS) / _TICKS, round(attempt.cpu * _TICKS) / _TICKS
    work, peak = attempt.work, round(attempt.peak_mb) or None
    return Success(work.task, work.number, attempt.start_time, wall, cpu, peak, *log, findings, attempt.result)


def report(
    attempt: Attempt, verdict: Diagnosis | None, wall: float, log: LogPlace, findings: Findings | None
) -> Outcome:
    result = Outcome(
        verdict or Diagnosis(None),
        exit_code=attempt.code,
        started=attempt.start_time,
        wall=wall,
        cpu=attempt.cpu,
        peak_mb=round(attempt.peak_mb) or None,
        log=log,
        tail=last_lines(attempt.capture.tail),
        findings=findings or Findings(),
        raised=attempt.result if attempt.code else "",
    )
    if verdict is None or attempt.code == 0:
        result.success, result.printed_done = success(attempt, wall, log, findings), attempt.capture.is_done
    return result
