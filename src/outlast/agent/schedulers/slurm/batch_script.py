"""What a batch script sees: the variables and the files that sbatch would have given it."""

from __future__ import annotations

import os
import pwd
import re
import zlib

from ....protocol.body import BatchScript

_NO_INDEX = "4294967294"  # what %a is outside an array
_FIRST_OWN_ID, _OWN_IDS = 100_000_000, 800_000_000  # above any of Slurm's
_MOST_DIGITS = 10
_OURS = re.compile("SLURM_(ARRAY_|RESTART_COUNT$|OPEN_MODE$)")


def inherited(env: dict[str, str]) -> dict[str, str]:
    """Without what describes our own array and its tries."""
    return {name: value for name, value in env.items() if not _OURS.match(name)}


def variables(batch: BatchScript, index: str | None, attempt: int, array_job: int) -> dict[str, str]:
    """To set over those of the job that it runs in."""
    own = dict(batch.variables)
    if index is not None:
        own.update(SLURM_ARRAY_TASK_ID=index, SLURM_ARRAY_JOB_ID=str(array_job))
    if attempt > 1:
        own["SLURM_RESTART_COUNT"] = str(attempt - 1)
    return own


def own_array_id(run_id: str) -> int:
    """That of no real job, since our arrays' elements are not the script's indices, and a retry is in another."""
    return _FIRST_OWN_ID + zlib.crc32(run_id.encode()) % _OWN_IDS


def stand_ins(batch: BatchScript, job_id: int, node: str) -> dict[str, str]:
    """Without Slurm. A script that removes /scratch/$SLURM_JOB_ID must never find that variable empty."""
    ids = dict.fromkeys(["SLURM_JOB_ID", "SLURM_JOBID"], str(job_id))
    return batch.stand_ins | ids | dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"], node)


def file_name(pattern: str, env: dict[str, str]) -> str:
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

    def replace(found: re.Match[str]) -> str:
        width, letter = min(int(found[1] or 0), _MOST_DIGITS), found[2]
        if letter == "u":
            return env.get("SLURM_JOB_USER") or pwd.getpwuid(os.getuid()).pw_name
        return numbers[letter].zfill(width) if letter in numbers else words.get(letter, found[0])

    return re.sub(r"%(\d{0,9})(.)", replace, pattern)


def command(batch: BatchScript, text: str, copy: str, env: dict[str, str]) -> list[str]:
    """The arguments of `batch_runner`. The first line is read as the kernel would, which scratch may not let do it."""
    interpreter = text.partition("\n")[0][2:].split(None, 1)
    output, error, source = (file_name(pattern, env) for pattern in (batch.output, batch.error, batch.input))
    files = [source or os.devnull, output, error or output, "a" if batch.appends else "w"]
    return [*files, *map(str.strip, interpreter), copy, *batch.args]
