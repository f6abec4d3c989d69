"""The agent starts only bash, and leaves it to bash to enter a folder or to find a program.

Either can hang on a mount. Done by the agent, or by its child before `exec`, that would hold up every task.
"""

from __future__ import annotations

import errno
import os
import shutil
import threading

BASH = shutil.which("bash") or "/bin/bash"
# With -p it reads no $BASH_ENV. The scripts turn that off again, or an exported $SHELLOPTS would pass it on.
_WITHOUT_STARTUP_FILES = (BASH, "--norc", "-p", "-c")
# It puts $OLDPWD back, so that a task has the same variables whether or not it has inherited its folder.
_ENTER_AND_RUN = 'set +p; set -- "${OLDPWD-}" "$@"; cd -- "$2" && OLDPWD=$1 && shift 2 && exec "$@"'


def through_bash(argv: list[str]) -> list[str]:
    """It exits with 127 if there is no such program."""
    return [*_WITHOUT_STARTUP_FILES, 'set +p; exec "$@"', "outlast", *argv]


class Workdirs:
    """The agent moves into the first project's folder, so that most tasks inherit theirs and need no second bash."""

    def __init__(self) -> None:
        self._first = threading.Lock()  # it is never released
        self._own: os.stat_result | None = None

    def command_in(self, folder: str, argv: list[str], search_path: str | None, project: str) -> list[str]:
        """It may hang. It raises OSError unless the folder can be entered and the program is there."""
        try:
            found = os.stat(os.path.join(folder, "."))
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder) from None
        if folder == project and self._first.acquire(blocking=False):
            os.chdir(folder)
            self._own = os.stat(".")
        if argv[0] == BASH and self._own and os.path.samestat(found, self._own):
            return argv
        program = os.path.join(folder, argv[0]) if "/" in argv[0] else argv[0]
        if not shutil.which(program, os.F_OK, search_path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0])
        return [*_WITHOUT_STARTUP_FILES, _ENTER_AND_RUN, "outlast", folder, *argv]
