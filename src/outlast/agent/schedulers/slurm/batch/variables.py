"""What a batch script sees: the variables and the files that sbatch would have given it."""

from __future__ import annotations

import os
import pwd
import re
import zlib
from collections.abc import Mapping

from .....base.taskid import format_id, substitute
from .....protocol.body import BatchScript
from .....protocol.plan import INDEX, MAX_TASKS

_NO_INDEX = "4294967294"  # what %a is outside an array
_FIRST_OWN_ID, _OWN_IDS = 100_000_000, 800_000_000  # above any of Slurm's
_MOST_DIGITS = 10
_OURS = re.compile("SLURM_(ARRAY_|RESTART_COUNT$|OPEN_MODE$)")
_SLUID = "SLURM_JOB_SLUID"  # only the releases that set it know %S and %r


def inherited(env: dict[str, str]) -> dict[str, str]:
    """Without what describes our own array and its tries."""
    return {name: value for name, value in env.items() if not _OURS.match(name)}


def of_its_job(batch: BatchScript, index: str | None, restarts: int, array_job: int) -> dict[str, str]:
    """To set over those of the job that it runs in."""
    own = dict(batch.variables)
    if index is not None:
        own.update(SLURM_ARRAY_TASK_ID=index, SLURM_ARRAY_JOB_ID=str(array_job))
    if index is not None and "PBS_O_WORKDIR" in own:
        own.update(PBS_ARRAYID=index, PBS_ARRAY_INDEX=index)
    if restarts:
        own["SLURM_RESTART_COUNT"] = str(restarts)
    return own


def arguments(batch: BatchScript, params: Mapping[str, str]) -> list[str]:
    return [substitute(each, params) for each in batch.args] if batch.in_a_recipe else batch.args


def array_id(batch: BatchScript, run_id: str, stage: str, params: Mapping[str, str], submission: int) -> int:
    """That of no real job, since our arrays' elements are not the script's indices, and a retry is in another."""
    others = {name: value for name, value in params.items() if name != INDEX}
    return _own_id(run_id + (format_id(stage, others) if batch.in_a_recipe else "")) + submission


def stand_ins(batch: BatchScript, run_id: str, task: int, first_attempt: int, node: str) -> dict[str, str]:
    """Without Slurm. A script that removes /scratch/$SLURM_JOB_ID must never find that variable empty."""
    job_id = str(_own_id(run_id) + 1 + task + MAX_TASKS * (first_attempt - 1))
    ids = dict.fromkeys(["SLURM_JOB_ID", "SLURM_JOBID", _SLUID], job_id)
    return batch.stand_ins | ids | dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"], node)


def _own_id(key: str) -> int:
    return _FIRST_OWN_ID + zlib.crc32(key.encode(errors="surrogateescape")) % _OWN_IDS


def checksums(env: Mapping[str, str]) -> dict[str, int]:
    return {name: zlib.crc32(os.fsencode(value)) for name, value in env.items()}


def file_name(pattern: str, env: Mapping[str, str]) -> str:
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)
    job, index = env.get("SLURM_JOB_ID", ""), env.get("SLURM_ARRAY_TASK_ID", _NO_INDEX)
    numbers = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": index,
        "b": index[-1],
        "J": job,
        "j": job,
        "n": "0",
        "t": "0",
    }
    words = {"N": env.get("SLURMD_NODENAME", ""), "s": "batch", "x": env["SLURM_JOB_NAME"], "%": "%"}
    if _SLUID in env:
        words["S"], numbers["r"] = env[_SLUID], env.get("SLURM_RESTART_COUNT", "0")

    def replace(found: re.Match[str]) -> str:
        width, letter = min(int(found[1] or 0), _MOST_DIGITS), found[2]
        if letter == "u":
            return env.get("SLURM_JOB_USER") or pwd.getpwuid(os.getuid()).pw_name
        unknown = found[0][1:] if found[1] else found[0]
        return numbers[letter].zfill(width) if letter in numbers else words.get(letter, unknown)

    return re.sub(r"%(\d{0,9})(.)", replace, pattern)


def interpreter(text: str) -> list[str]:
    """The first line is read as the kernel would, which a scratch folder may not let do it."""
    return [word.strip() for word in text.partition("\n")[0][2:].split(None, 1)]
