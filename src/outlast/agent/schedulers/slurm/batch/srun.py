"""A batch script's `srun`, where there is no Slurm. A step of one task is a plain command, and any other is refused."""

from __future__ import annotations

import os
import shutil
import sys
from typing import NoReturn

from .....base.process import signals
from ..srun import Option, parse
from .call import Call

# These say only where a step runs and what it may use. Any other option might change what it does.
_IGNORED_WITH_A_VALUE = (
    "--cpu-bind", "--cpu_bind", "--cpus-per-task", "--distribution", "--gpu-bind", "--gpus", "--gpus-per-node",
    "--gpus-per-task", "--gres", "--hint", "--job-name", "--mem", "--mem-per-cpu", "--mpi", "-J", "-m",
)  # fmt: skip
_IGNORED_FLAGS = (
    "--exact", "--exclusive", "--kill-on-bad-exit", "--overlap", "--unbuffered", "--whole", "-K",
)  # fmt: skip
_COUNTS = ("--nodes", "--ntasks", "--ntasks-per-node")
_REMEDY = "Add --on slurm, or call the program without srun"
_NOT_FOUND = 2  # the exit status of a step whose program is missing


def handle(call: Call) -> NoReturn:
    """What cannot be done ends the task, since few scripts check how a step has ended."""
    options, command, is_command = parse(call.words, _help)
    unknown = [option.words[0] for option in options if not _is_understood(option)] + ([] if is_command else command)
    if unknown or not command or ":" in command:
        call.end_the_task(f"`{' '.join(['srun', *unknown[:1]])}` cannot be honoured without Slurm. {_REMEDY}")
    counts = {option.name: option.value for option in options if option.name in _COUNTS}
    counts.setdefault("--ntasks", counts.get("--ntasks-per-node") or call.env.get("SLURM_NTASKS", "1"))
    if set(counts.values()) != {"1"}:
        call.end_the_task(f"without Slurm, `srun` starts only one task on one node. {_REMEDY}")
    program = shutil.which(command[0]) or shutil.which(command[0], path=".")  # srun looks in the current folder too
    if program is None:
        print(f"srun: {command[0]}: there is no such program", file=sys.stderr)
        sys.exit(_NOT_FOUND)
    signals.reset_before_exec()
    os.execve(program, command, os.environ | {"SLURM_NTASKS": "1", "SLURM_NPROCS": "1"})


def _is_understood(option: Option) -> bool:
    is_unbuffered = option.words == ["-u"]
    return is_unbuffered or option.name in (*_IGNORED_WITH_A_VALUE, *_IGNORED_FLAGS, *_COUNTS)


def _help() -> str:
    """In the layout of `srun --help`, from which `parse` learns which options take a value."""
    return "\n".join(
        [*(f" {name}=" for name in _IGNORED_WITH_A_VALUE + _COUNTS), *(f" {name}" for name in _IGNORED_FLAGS)]
    )
