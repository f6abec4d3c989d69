"""One call that a batch script makes of a command of Slurm's."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from typing import NoReturn

from .....base.process import signals
from .....protocol.causes import Doubt
from .job import Doubtful, MustEnd, ScriptJob

LINE = "OUTLAST_LINE"  # of the script, where bash can tell
COMMANDS = ("sbatch", "scancel", "scontrol", "squeue", "sacct", "sstat")
_NOT_FOUND = 127
_SECONDS_TO_BE_STOPPED = 60


def function_variable(command: str) -> str:
    """In which bash exports a function of that name."""
    return f"BASH_FUNC_{command}%%"


class Call:
    """Its `env` is the script's, without our wrappers."""

    def __init__(self, job: ScriptJob, command: str, words: list[str]) -> None:
        self.job, self.command, self.words = job, command, words
        self.env = {name: value for name, value in os.environ.items() if job.wrappers not in value or name == "PATH"}
        folders = self.env.get("PATH", os.defpath).split(":")
        self.env["PATH"] = ":".join(each for each in folders if each != job.wrappers)
        line = self.env.pop(LINE, "")
        self.where = os.path.basename(job.path) + (f":{line}" if line else "")
        self.real = shutil.which(command, path=self.env["PATH"])

    def for_slurm(self, word: str) -> str:
        """With the job's real id in place of the one that it has in the script's array."""
        job = self.job
        if not (job.array_id and job.slurm_id):
            return word
        return re.sub(rf"(?<!\d){job.array_id}_{job.index}(?!\d)", job.slurm_id, word)

    def names_others_of_its_array(self) -> bool:
        array = self.job.array_id
        named = (self.for_slurm(word).replace(f"{array}_{self.job.index}", "") for word in self.words)
        return bool(array) and any(re.search(rf"(?<![\w/]){array}(?![\d/])", word) for word in named)

    def pass_on(self) -> NoReturn:
        if self.names_others_of_its_array():
            self.job.tell(Doubtful(Doubt.WHOLE_ARRAY, self.command))
        real = self._program()
        signals.reset_before_exec()
        os.execve(real, [real, *map(self.for_slurm, self.words)], self.env)

    def ask(self, words: list[str], stdin: bytes | None = None) -> tuple[int, str]:
        """The real command's exit status and output. It may end our job, so both of us outlast TERM."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        done = subprocess.run([self._program(), *words], input=stdin, stdout=subprocess.PIPE, env=self.env)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return signals.shell_status(done.returncode), os.fsdecode(done.stdout)

    def answer(self, code: int, output: str = "") -> NoReturn:
        sys.stdout.buffer.write(os.fsencode(output))
        sys.exit(code)

    def end_the_task(self, why: str) -> NoReturn:
        """The agent stops the script, which meanwhile waits for us."""
        self.job.tell(MustEnd(f"{self.where}: {why}"))
        time.sleep(_SECONDS_TO_BE_STOPPED)
        sys.exit(1)

    def _program(self) -> str:
        if self.real is None:
            print(f"{self.command}: command not found", file=sys.stderr)
            sys.exit(_NOT_FOUND)
        return self.real
