"""The job of a COLLECTING attempt: all that is done with its files once its processes have ended."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import itertools
import os
import shutil
import zlib
from typing import NamedTuple

from ...base.io.file_jobs import Note
from ...base.io.records import bytes_in, make_folders
from ...base.io.retry import exists
from ...base.text import some_of
from ...protocol.causes import Cause, Reason
from ...protocol.outcomes import Diagnosis, Findings
from ..attempts.attempt import Attempt
from ..backlog import Backlog
from ..launch.places import untouched
from ..workers.attempt import WorkerAttempt
from . import shard_checks

_MOST_FILES, _SAMPLE_BYTES = 500, 16384  # of a task's folder, to tell whether it has changed


class Order(NamedTuple):
    """What is known when the job starts."""

    verdict: Diagnosis | None  # None if it is a success so far
    is_output_sound: bool
    may_await_peers: bool  # another node's file may still be hidden from this one


class Collected(NamedTuple):
    """What the job has found. Unless it must be done again, the attempt's own files are gone."""

    verdict: Diagnosis | None = None
    findings: Findings | None = None  # the attempt's, with what it has handed over
    left_nothing: bool = False  # it failed, and its task's folder is empty
    must_verify: bool = False
    must_await_peers: bool = False


def uses_files(attempt: Attempt) -> bool:
    """Beyond the agent's own scratch folder."""
    files, sources = attempt.files, attempt.sources
    has_outputs = attempt.has_started and (attempt.spec.outputs or (sources and sources.has_files))
    return bool(has_outputs or files.output or files.input or files.task_dir or files.upload)


def collect(attempt: Attempt, order: Order, backlog: Backlog, note: Note) -> Collected:
    """It changes nothing of the attempt but its sources' record. After an OSError it can be done again."""
    files, verdict, findings = attempt.files, order.verdict, attempt.findings
    if attempt.sources and attempt.has_started:
        with contextlib.suppress(OSError):  # which leaves the record as it was taken
            attempt.sources.look_again(note)
    note(backlog.folder.path)
    if verdict is None and files.output and not order.is_output_sound:
        verdict = shard_checks.fault_of_its_kind(attempt)
        if not (verdict or shard_checks.is_plainly_sound(attempt)):
            return Collected(must_verify=True)
    if verdict is None and (verdict := _missing_outputs(attempt, backlog, note)):
        backlog.check()
        if order.may_await_peers:
            return Collected(must_await_peers=True)
    note(files.task_dir or backlog.folder.path)
    if verdict is None and (files.output or attempt.work.extras.keep):
        findings = _hand_over(attempt, backlog)
    if verdict and verdict.resume and attempt.warned_for and attempt.warned_for.reason is Reason.ALLOCATION_ENDED:
        verdict = dataclasses.replace(verdict, saved=_digest_of(files.task_dir))
    saves = attempt.spec.checkpoint or attempt.spec.body.has_own_job  # perhaps elsewhere than in its folder
    may_have_saved = saves and attempt.has_started
    if verdict is None and files.resubmissions:
        shutil.rmtree(files.resubmissions, ignore_errors=True)
    left_nothing = bool(verdict and files.task_dir and not may_have_saved and files.has_an_empty_task_dir())
    files.remove()
    return Collected(verdict, findings, left_nothing)


def _missing_outputs(attempt: Attempt, backlog: Backlog, note: Note) -> Diagnosis | None:
    files, is_required = attempt.files, attempt.work.extras.output_required
    if not (attempt.spec.outputs or is_required) or attempt.rank > 0:
        return None
    missing, old = [], []
    for name in files.declared_outputs:
        note(path := os.path.join(files.folder, name))
        if not exists(path):
            missing.append(name)
        elif name in files.old_outputs:
            old += untouched(files.folder, {name: files.old_outputs[name]})
    if is_required and not (exists(files.output) or exists(backlog.folder.output(attempt.name))):
        missing.append("$OUTLAST_OUTPUT")
    if missing:
        return Diagnosis(Cause.BAD_OUTPUT, f"it exited 0 but did not write {some_of(missing)}")
    if old:
        why = f"it exited 0 but left {some_of(old)} as it was before. A script that skips finished work can `touch` it"
        return Diagnosis(Cause.BAD_OUTPUT, why)
    return None


def _hand_over(attempt: Attempt, backlog: Backlog) -> Findings:
    """Move its output to where the coordinator will look."""
    files, target = attempt.files, backlog.folder.output(attempt.name)
    findings = dataclasses.replace(attempt.findings or Findings(), kept={})
    if files.output and attempt.rank == 0:
        if exists(files.output):
            _check_readable(files.output)
            make_folders(os.path.dirname(target))
            os.rename(files.output, target)
        if exists(target):
            findings.output_bytes, findings.output = bytes_in(target), files.output_name
    if isinstance(attempt, WorkerAttempt) and attempt.reply and attempt.reply.rejects:
        findings.rejects = attempt.reply.rejects
        if exists(attempt.rejects):
            os.rename(attempt.rejects, backlog.folder.rejects(attempt.name))
        findings.rejects_bytes = bytes_in(backlog.folder.rejects(attempt.name))
    for name, pattern in attempt.work.extras.keep.items():
        if paths := sorted(glob.glob(os.path.join(glob.escape(files.task_dir), pattern))):
            findings.kept[name] = paths
    backlog.check()
    return findings


def _check_readable(path: str) -> None:
    """Or it could be neither merged nor sent back over SSH."""

    def fail(error: OSError) -> None:
        raise error

    levels = os.walk(path, onerror=fail) if os.path.isdir(path) else ()
    inside = (os.path.join(top, name) for top, folders, files in levels for name in folders + files)
    for each in itertools.chain([path], inside):
        if not os.access(each, os.R_OK):
            os.close(os.open(each, os.O_RDONLY | os.O_NONBLOCK))  # which says why not


def _digest_of(task_dir: str) -> str:
    """By content, since a task that gets nowhere may well save the same again. Large files are only sampled."""
    paths = (os.path.join(top, name) for top, _, files in os.walk(task_dir) for name in files)
    digest = 0
    for path in sorted(itertools.islice(paths, _MOST_FILES)):
        digest = zlib.crc32(os.fsencode(path), digest)
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                file.seek(offset)
                digest = zlib.crc32(b"%d %b" % (size, file.read(_SAMPLE_BYTES)), digest)
    return f"{digest:08x}" if digest else ""
