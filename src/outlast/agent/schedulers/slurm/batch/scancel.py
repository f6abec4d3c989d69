"""A batch script's `scancel`, as far as it is about the script's own job or array."""

from __future__ import annotations

import getopt
import re

from .....formats.sbatch.values import read_array
from .call import Call
from .job import NEXT_JOB, ArrayCancelled, NextJobCancelled, ScriptJob

_SHORT = "A:bcfiM:n:p:Qq:R:s:t:u:vw:"
_LONG = "account= batch ctld full interactive clusters= jobname= name= me partition= quiet qos= reservation= signal="
_LONG += " state= user= verbose nodelist= wckey="
_KILL = ("KILL", "SIGKILL", "9")


def handle(call: Call) -> None:
    try:
        pairs, operands = getopt.gnu_getopt(call.words, _SHORT, _LONG.split())
    except getopt.GetoptError:
        return
    job, options = call.job, dict(pairs)
    flags = [word for name, value in pairs for word in ([name, value] if value else [name])]
    named = [each for word in operands for each in re.findall(r"(?:\[[^]]*\]|[^,\s])+", word)]
    if options.get("-s", options.get("--signal", "KILL")).upper() not in _KILL:
        if job.slurm_id and job.id in named:
            call.answer(
                *call.ask([*flags, *(job.slurm_id if each == job.id else call.for_slurm(each) for each in named)])
            )
        return
    is_by_name = not named and job.name in map(options.get, ("-n", "--name", "--jobname"))
    own = [job.array_id or job.id, NEXT_JOB] if is_by_name else [each for each in named if _is_ours(each, job)]
    if not own:
        return
    others, code = [call.for_slurm(each) for each in named if each not in own], 0
    if others or (is_by_name and call.real):
        code, _ = call.ask([*flags, *others])
    _cancel(call, own, options.get("-t", options.get("--state", "")).upper())
    call.answer(code)


def _is_ours(name: str, job: ScriptJob) -> bool:
    """A step is Slurm's to cancel."""
    is_of_its_array = bool(job.array_id) and name.partition("_")[0] == job.array_id and "." not in name
    return name in (job.id, NEXT_JOB) or is_of_its_array


def _cancel(call: Call, names: list[str], state: str) -> None:
    job, waiting, running = call.job, state in ("", "PENDING", "PD"), state in ("", "RUNNING", "R")
    if NEXT_JOB in names and waiting:
        job.tell(NextJobCancelled())
    includes_itself = job.id in names
    for name in (each for each in names if each not in (job.id, NEXT_JOB)):
        indices = name.partition("_")[2]
        try:
            spans = read_array(indices).spans if indices not in ("", "*") else None
        except ValueError:
            call.pass_on()
        bounds = None if spans is None else [[each.start, each.stop, each.step] for each in spans]
        job.tell(ArrayCancelled(bounds, waiting, running))
        includes_itself |= spans is None or any(int(job.index) in span for span in spans)
    if includes_itself and running:
        call.end_the_task("it ran `scancel` on its own job")
