"""Scripts reach bash in files. On its command line, anyone on the node could read a token in them with `ps`."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil

from ...base.io.records import write_all

# With `eval`, and not as `bash FILE`, so that $0 and bash's messages name the stage.
_RUN_FILE = 'OUTLAST_SCRIPT=$(<"$1"); shift; eval "$OUTLAST_SCRIPT"'
BASH_FLAGS = ("--norc", "-eo", "pipefail", "-c")
_PLAIN_COMMAND = re.compile(r"""([\w./+-]+)(?: (?:\$\{\w+\}|[\w./+=,:@%~*"'$ -])*)?\n?""")


class ScriptFiles:
    """A script that a whole stage has is written once. One that a single attempt has is that attempt's to remove."""

    def __init__(self) -> None:
        self._shared: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def shared(self, script: str, folder: str) -> str:
        path = self._shared.get((script, folder))
        if path is None or not os.access(path, os.R_OK):  # a cleaner of /tmp may have removed it
            path = self._shared[script, folder] = self.write(script, folder)
        return path

    def write(self, script: str, folder: str) -> str:
        path = f"{folder}/script-{next(self._numbers)}"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o400)
        try:
            write_all(fd, os.fsencode(script))
        finally:
            os.close(fd)
        return path


def is_one_program(script: str) -> bool:
    """Such a script needs no file, since its words go on the program's own command line anyway.

    That spares a short task a process: bash becomes the program, which it does not do within `eval`.
    """
    command = _PLAIN_COMMAND.fullmatch(script)
    return command is not None and _is_a_program(command[1])


@functools.lru_cache(256)
def _is_a_program(name: str) -> bool:
    return "/" in name or shutil.which(name) is not None


def bash_arguments(path: str, name: str) -> list[str]:
    """To run the script in that file. Any further arguments become its own."""
    return [*BASH_FLAGS, _RUN_FILE, name, path]
