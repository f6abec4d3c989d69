"""A batch script's `sbatch`. If the script submits itself again, that becomes its task's next attempt."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import sys
import time

from .....base.errors import OutlastError
from .....base.io import records
from .....formats.sbatch.directives import read_command_line
from .....formats.sbatch.values import read_begin
from .....formats.text.textfile import read_text
from .....protocol.causes import Doubt
from .....protocol.programs import GPU_VARIABLES, MARK
from . import variables
from .call import Call
from .job import NEXT_JOB, Condition, Doubtful, Resubmission, Resubmitted, ScriptJob, SubmittedAnother

PASSED_ON = ("job-name", "output", "error", "input", "open-mode", "chdir")
# Each job has its own of these.
_OF_ONE_JOB = re.compile(
    "|".join([r"(SLURM|SLURMD|SBATCH|SRUN|OUTLAST)_\w+|(OLD)?PWD|SHLVL|_|HOSTNAME|TMPDIR", *GPU_VARIABLES])
)
_STAGES = "Make each job a stage with `sbatch`, and use `needs`"
_EDITED = "it submitted its own file, which has been edited. Run that again, or pass what changes as an argument"
_OF_ITS_SIZE = re.compile(r"gres|gpus.*|cpus-.*|mem.*|nodes|ntasks.*|exclusive")


def handle(call: Call) -> None:
    try:
        directives, rest = read_command_line(call.words, "sbatch")
    except OutlastError:
        return
    options = {each.name: each.value or "" for each in directives}
    if options.keys() & {"help", "usage", "version", "test-only"}:
        return
    stdin = None if rest or "wrap" in options else sys.stdin.buffer.read()
    if stdin == records.read_file(call.job.copy) or (rest and _is_the_script(rest[0], call.job)):
        if rest and _lines_of(rest[0]) != _lines_of(call.job.copy):
            call.end_the_task(_EDITED)
        _resubmit(call, options, rest[1:])
    _submit_another(call, options, stdin)


def _is_the_script(path: str, job: ScriptJob) -> bool:
    """A copy of it counts too, unless that is to run in another folder."""
    with contextlib.suppress(OSError):
        if os.path.samefile(path, job.copy) or (os.path.exists(job.path) and os.path.samefile(path, job.path)):
            return True
        return os.path.samefile(".", job.workdir) and filecmp.cmp(path, job.copy, shallow=False)
    return False


def _lines_of(path: str) -> list[str]:
    return read_text(path).splitlines()


def _submit_another(call: Call, options: dict[str, str], stdin: bytes | None) -> None:
    job = call.job
    needed = set(re.findall(r"(?<=:)\d+", call.for_slurm(options.get("dependency", ""))))
    if needed & {job.array_id, NEXT_JOB, "" if job.slurm_id else job.id}:
        call.end_the_task(f"it submitted a job that depends on one which Slurm does not know. {_STAGES}")
    call.env.pop(MARK, None)
    code, output = call.ask(list(map(call.for_slurm, call.words)), stdin)
    if found := re.search(r"(?m)^(?:Submitted batch job )?(\d+)", output):
        job.tell(SubmittedAnother(found[1]))
    if code == 0 and "wait" not in options:
        job.tell(Doubtful(Doubt.OTHER_JOB, f"job {found[1]}" if found else "a job"))
    call.answer(code, output)


def _resubmit(call: Call, options: dict[str, str], args: list[str]) -> None:
    job = call.job
    try:
        event = Resubmitted(_condition(options.get("dependency", ""), job), _begin(options.get("begin")))
        _check(options, job)
    except ValueError as error:
        call.end_the_task(f"it submitted itself again {error}")
    passed = job.options | {name: value for name, value in options.items() if name in PASSED_ON}
    if "chdir" in options or not job.has_chdir:
        passed["chdir"] = os.path.abspath(options.get("chdir", ""))
    unset = [name for name in job.checksums if name not in call.env and not _OF_ONE_JOB.fullmatch(name)]
    resubmission = Resubmission(args, _exported(options.get("export"), call), passed, unset)
    try:
        records.make_folders(os.path.dirname(job.resubmission))
        records.replace_file(job.resubmission, records.encode(resubmission.to_json()), 0o600)
    except OSError as error:
        call.end_the_task(f"it submitted itself again, and that could not be saved ({error.strerror})")
    job.tell(event)
    call.answer(0, f"{NEXT_JOB}\n" if "parsable" in options else f"Submitted batch job {NEXT_JOB}\n")


def _check(options: dict[str, str], job: ScriptJob) -> None:
    """A task is one job after another. Raises ValueError with the rest of a sentence."""
    if options.get("array", "").partition("%")[0] not in (job.index, f"{job.index}-{job.index}"):
        raise ValueError("as an array of other tasks. Give the whole array at the start, with --option=--array=...")
    if job.has_next_job():
        raise ValueError(f"for the second time. {_STAGES}")
    for name, value in options.items():
        if _OF_ITS_SIZE.fullmatch(name) and (option := f"--{name}={value}".rstrip("=")) not in job.job_options:
            raise ValueError(f"with {option}, and all of a task's jobs have one size. {_STAGES}")
    for name in options.keys() & {"wait", "hold", "export-file"}:
        raise ValueError(f"with --{name}, which cannot be honoured. Remove that")


def _condition(dependency: str, job: ScriptJob) -> Condition:
    """The next attempt always waits for this one's end."""
    kinds = set()
    for part in filter(None, re.split("[,?]", dependency)):
        kind, *jobs = part.split(":")
        if not {each.partition("+")[0] for each in jobs} <= {*job.own_names, job.array_id}:
            raise ValueError(f"to wait for another job. {_STAGES}")
        kinds.add(kind.replace("aftercorr", Condition.OK.value))
    conditions = [each for each in (Condition.OK, Condition.NOT_OK) if each.value in kinds]
    return conditions[0] if len(conditions) == 1 else Condition.ANY


def _begin(text: str | None) -> float:
    try:
        return read_begin(text, time.time()) if text else 0
    except ValueError as error:
        raise ValueError(f"with --begin={text}, which {error}") from None


def _exported(export: str | None, call: Call) -> dict[str, str]:
    """What the next job gets beyond the first one's variables."""
    job, sums = call.job, variables.checksums(call.env)
    items = export.split(",") if export is not None else ["ALL"] * job.exports_all
    changed = (name for name in call.env if job.checksums.get(name) != sums[name] and not _OF_ONE_JOB.fullmatch(name))
    kept = {name: call.env[name] for name in changed if name in items or "ALL" in map(str.upper, items)}
    return kept | dict(item.split("=", 1) for item in items if "=" in item)
