"""What an attempt whose processes have ended amounts to."""

from __future__ import annotations

import glob
import itertools
import os
import shutil
import sys
from typing import Any

from ..base import metrics
from ..base.records import Json, bytes_in, make_folders
from ..base.taskid import params_of, substitute
from ..base.text import last_lines, megabytes, plural, some_of
from . import diagnosis
from .attempt import Attempt
from .helpers import Call, Routine
from .layout import AgentFolder, python_command

SIGKILLED = 137


def judge(attempt: Attempt, oom_kills: int, had_the_job_to_itself: bool) -> Json | None:
    """None for a success, else the cause and its evidence. Missing outputs are judged apart."""
    code, capture, spec = attempt.code, attempt.capture, attempt.spec
    if attempt.verdict:
        return attempt.verdict if attempt.verdict["cause"] else None
    if attempt.warned and not (capture.is_done and code == 0):
        return {**attempt.warned, "resume": True}
    if attempt.warned is None and (stopped := diagnosis.by_rule(spec["rules"], None, capture)):
        return stopped
    if code and (ruled := diagnosis.by_rule(spec["rules"], code, capture)):
        return ruled
    if oom_kills > attempt.oom_kills and (
        code == SIGKILLED or had_the_job_to_itself or diagnosis.shows_killed_child(capture.tail)
    ):
        return {"cause": "oom", "why": "the kernel killed one of its processes for lack of memory"}
    if diagnosis.shows_slurm_oom(capture.tail):
        return {"cause": "oom", "why": "Slurm killed one of its steps for lack of memory"}
    if code and attempt.peak_mb > attempt.work.size.get("mem", attempt.peak_mb):
        return over_memory(attempt.peak_mb, attempt.work.size["mem"])
    if code:
        return diagnosis.by_signature(code, capture.tail, bool(attempt.gpus))
    if attempt.work.stage.patterns.done and not capture.is_done and attempt.rank == 0:
        return {"cause": "timeout", "why": "it exited 0 without printing its `done` line", "resume": True}
    return None


def over_memory(used: float, limit: int) -> Json:
    return {"cause": "oom", "why": f"it used {megabytes(used)} of memory, and `mem` is {megabytes(limit)}"}


def _declared(attempt: Attempt) -> list[str]:
    params = {
        **params_of(attempt.work.id),
        **attempt.work.extra.get("params", {}),
        "OUTLAST_TASK_DIR": attempt.task_dir,
    }
    return [os.path.expanduser(substitute(path, params)) for path in attempt.spec["outputs"]]


def output_paths(attempt: Attempt) -> list[str]:
    return [os.path.join(attempt.folder, path) for path in (*_declared(attempt), attempt.output) if path]


def missing_outputs(attempt: Attempt) -> Json | None:
    extra = attempt.work.extra
    if attempt.rank > 0 or not (attempt.spec["outputs"] or extra):
        return None
    missing = [path for path in _declared(attempt) if not os.path.exists(os.path.join(attempt.folder, path))]
    if extra.get("output_required") and not os.path.exists(attempt.output):
        missing.append("$OUTLAST_OUTPUT")
    return {"cause": "bad_output", "why": f"it exited 0 but did not write {some_of(missing)}"} if missing else None


def check_input(attempt: Attempt) -> Routine:
    """A large input is not read through when it is split, so look for a malformed record once a task has failed."""
    answer = yield Call([*python_command(sys.executable, "outlast.agent.extract"), attempt.input], 120)
    attempt.input_fault = answer.output.strip() if answer.code == 0 else ""


def findings(attempt: Attempt, now: float) -> Json:
    """What was measured beyond time and memory. Empty for most attempts."""
    more: Json = {}
    if attempt.metrics and os.access(attempt.metrics, os.R_OK):
        try:
            more["metrics"], bad_lines = metrics.read(attempt.metrics)
            os.unlink(attempt.metrics)
        except OSError:
            bad_lines = 0
        if bad_lines:
            notice = f"outlast: ignored {plural(bad_lines, 'line')} in $OUTLAST_METRICS: each must be a JSON object\n"
            attempt.capture.feed(notice.encode(), now)
    if attempt.gpu_samples:
        more["gpu_util"] = round(attempt.gpu_utilisation, 1)
    if attempt.gpu_memory_mb:
        more["gpu_mem"] = attempt.gpu_memory_mb
    return more


def hand_over(attempt: Attempt, folder: AgentFolder) -> Json:
    """Move a successful attempt's output to where the coordinator will look."""
    more: Json = {}
    if attempt.output and attempt.rank == 0 and os.path.exists(attempt.output):
        inside = (
            os.path.join(top, name) for top, folders, files in os.walk(attempt.output) for name in folders + files
        )
        for path in itertools.chain([attempt.output], inside):
            if not os.access(path, os.R_OK):  # it could be neither merged nor sent back over SSH
                raise OSError(f"{path} cannot be read")
        make_folders(os.path.dirname(folder.output(attempt.name)))
        os.rename(attempt.output, folder.output(attempt.name))
        more.update(output=attempt.work.extra["output"], bytes=bytes_in(folder.output(attempt.name)))
    for name, pattern in attempt.work.extra.get("keep", {}).items():
        if paths := sorted(glob.glob(os.path.join(glob.escape(attempt.task_dir), pattern))):
            more.setdefault("kept", {})[name] = paths
    return more


def clean_up(attempt: Attempt) -> None:
    for path in (attempt.input, attempt.output):
        if path:
            shutil.rmtree(os.path.dirname(path), ignore_errors=True)


def success_row(attempt: Attempt, wall: float, log: list[int], more: Json) -> list[Any]:
    work = attempt.work
    row = [work.task, work.number, round(attempt.clock, 3), round(wall, 4), round(attempt.cpu, 4), _peak(attempt), *log]
    return [*row, more] if more else row


def failure_report(attempt: Attempt, verdict: Json, wall: float, log: list[int], more: Json) -> Json:
    measured = {"started": attempt.clock, "wall": wall, "cpu": attempt.cpu, "peak": _peak(attempt), "log": log}
    return {"exit": attempt.code, "tail": last_lines(attempt.capture.tail), **measured, **more, **verdict}


def _peak(attempt: Attempt) -> int | None:
    return round(attempt.peak_mb) or None
