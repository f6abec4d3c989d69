"""What a batch script runs when it calls a command of Slurm's. Run as `wrappers FOLDER COMMAND ARGUMENTS`."""

from __future__ import annotations

import shlex
import sys

from .....base.io.records import make_folders, replace_file
from ....node.own_code import OwnCode
from . import sbatch, scancel, scontrol, srun
from .call import COMMANDS, LINE, Call, function_variable
from .job import ScriptJob

_WITHOUT_SLURM = ("sbatch", "scancel", "scontrol")


def install(job: ScriptJob, code: OwnCode, env: dict[str, str]) -> None:
    """On the PATH, and as functions too, since those outlast a script that sets its own PATH.

    The files are on this node alone. On any other, both ways lead to the real command.
    """
    make_folders(job.wrappers)
    for command in COMMANDS if job.slurm_id else _WITHOUT_SLURM:
        env.setdefault(function_variable(command), _function(command, shlex.quote(_write(job, code, command))))
    if not job.slurm_id:
        _write(job, code, "srun")  # and no function, whose subshell would get the signals that are meant for the step
    env["PATH"] = f"{job.wrappers}:{env.get('PATH', '/usr/local/bin:/usr/bin:/bin')}"


def _write(job: ScriptJob, code: OwnCode, command: str) -> str:
    path, argv = f"{job.wrappers}/{command}", [*code.command(__name__), job.folder, command]
    replace_file(path, f'#!/bin/bash -p\nexec {shlex.join(argv)} "$@"\n'.encode(errors="surrogateescape"), 0o755)
    return path


def _function(command: str, wrapper: str) -> str:
    lines = [
        "{ set +x; } 2>/dev/null",
        f'[ "${{BASH_SOURCE[1]:-}}" != "$0" ] || export {LINE}=${{BASH_LINENO[0]}}',
        f'[ ! -x {wrapper} ] || exec {wrapper} "$@"',
        f'exec {command} "$@"',
    ]
    return f"() {{ ( {'; '.join(lines)} ) }}"


def _squeue(call: Call) -> None:
    """Slurm does not know the file that the job's script came from."""
    asks_for_command = any(word.lower().endswith(("%o", "command")) for word in call.words)
    if asks_for_command and any(word.endswith(tuple(call.job.own_names)) for word in call.words):
        code, output = call.ask(list(map(call.for_slurm, call.words)))
        call.answer(code, output.replace("(null)", call.job.path))


def main() -> None:
    folder, command, *words = sys.argv[1:]
    call = Call(ScriptJob.load(folder), command, words)
    handlers = {
        "sbatch": sbatch.handle,
        "scancel": scancel.handle,
        "scontrol": scontrol.handle,
        "squeue": _squeue,
        "srun": srun.handle,
    }
    if command in handlers and call.env.get("SLURM_JOB_ID", call.job.id) == call.job.id:
        handlers[command](call)  # which returns only if the real command is to do it all
    call.pass_on()
