"""A batch script's `scontrol`, as far as it is about the script's own job."""

from __future__ import annotations

import itertools
import os
import re
import sys

from .....base.io.records import read_file, replace_file
from .call import Call
from .job import Requeued, ScriptJob

_WHOLE_ARRAY = "`scontrol requeue` of other tasks of its array cannot be honoured. Name only $SLURM_JOB_ID"


def handle(call: Call) -> None:
    words = [word for word in call.words if not word.startswith("-")]
    verb, rest = "".join(words[:1]).lower(), words[1:]
    if verb in ("requeue", "requeuehold"):
        _requeue(call, verb, [job for word in rest for job in word.split(",")])
    elif verb == "show" and rest:
        _show(call, *re.split(r"[= ]", " ".join(rest) + " ", maxsplit=2)[:2])
    elif verb == "update":
        _update(call)
    elif verb == "write" and rest[:1] == ["batch_script"] and set(rest[1:2]) & set(call.job.own_names):
        _write_script(call, "-" if call.words[-1] == "-" else "".join(rest[2:3]))


def _requeue(call: Call, verb: str, jobs: list[str]) -> None:
    job = call.job
    if call.names_others_of_its_array():
        call.end_the_task(_WHOLE_ARRAY)
    if set(jobs).isdisjoint(job.own_names):
        return
    if job.slurm_id:
        code, output = call.ask([_with_slurm_id(word, job) for word in call.words])
    elif verb == "requeuehold":
        call.end_the_task("`scontrol requeuehold` cannot be honoured without Slurm. Use `scontrol requeue`")
    elif job.requeues:
        code, output = 0, ""
    else:
        sys.exit(f"Requested operation is presently disabled for job {job.id}")
    if code == 0:
        job.tell(Requeued())
    call.answer(code, output)


def _with_slurm_id(word: str, job: ScriptJob) -> str:
    """One element of our array has the id of the whole array."""
    return ",".join(job.slurm_id if each in job.own_names else each for each in word.split(","))


def _show(call: Call, entity: str, named: str) -> None:
    job = call.job
    if entity.lower() in ("hostname", "hostnames") and call.real is None:
        call.answer(0, call.env.get("SLURMD_NODENAME", "") + "\n")
    if entity.lower() not in ("job", "jobs", "jobid") or named not in filter(None, [*job.own_names, job.array_id]):
        return
    flags = [word for word in call.words if word.startswith("-")]
    if job.slurm_id:
        code, output = call.ask([*flags, "show", "job", job.slurm_id])
    else:
        separator = " " if {"-o", "--oneliner"} & set(flags) else "\n   "
        keys = [f"JobId={job.id} JobName=", "JobState=RUNNING", "Command=", "WorkDir=", "StdErr=", "StdOut="]
        code, output = 0, separator.join(keys) + "\n"
    call.answer(code, as_under_sbatch(output, job))


def as_under_sbatch(shown: str, job: ScriptJob) -> str:
    """What `scontrol show job` has printed, with the script's own names in place of ours."""
    files = {"StdIn": job.input, "StdOut": job.output, "StdErr": job.error}
    values = {key: os.path.join(job.workdir, path) for key, path in files.items()}
    values |= {"JobName": job.name, "Command": job.path, "WorkDir": job.workdir}
    values |= {"ArrayJobId": job.array_id, "ArrayTaskId": job.index} if job.array_id else {}
    pattern = rf"(?m)(?<!\S)({'|'.join(values)})=.*?(?= +[A-Z][\w:/]*=| *$)"
    return re.sub(pattern, lambda found: f"{found[1]}={values[found[1]]}", shown)


def _update(call: Call) -> None:
    """A new name is left out, since the run knows its jobs by their names."""
    job = call.job
    pairs = {word: word.lower().partition("=") for word in call.words}
    own = [word for word, (key, _, value) in pairs.items() if key in ("job", "jobid") and value in job.own_names]
    if not own:
        return
    kept = [word for word, (key, _, _) in pairs.items() if key not in ("name", "jobname") and word not in own]
    if not (job.slurm_id and any("=" in word for word in kept)):
        call.answer(0)
    before = list(itertools.takewhile(lambda word: "=" not in word or word.startswith("-"), kept))
    call.answer(*call.ask([*before, f"JobId={job.slurm_id}", *kept[len(before) :]]))


def _write_script(call: Call, target: str) -> None:
    text = read_file(call.job.copy)
    if target == "-":
        call.answer(0, os.fsdecode(text))
    target = target or f"slurm-{call.job.id}.sh"
    try:
        replace_file(target, text)
    except OSError as error:
        sys.exit(f"failed to open file `{target}`: {error.strerror}")
    call.answer(0, f"batch script for job {call.job.id} written to {target}\n")
