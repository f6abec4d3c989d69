"""The log of every Slurm and ssh call, for whoever debugs a site. It holds no environment and no script."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shlex
import sys
import time
from collections import deque

from ..process import procs
from ..text import hide_exports, printable, shorten
from . import records

_MOST_CHARACTERS = 1000  # of what a call printed
_MOST_UNSAVED = 1000

logger = logging.getLogger("outlast.calls")
_numbers = itertools.count(1)


class LoggedCall:
    """Writes one line now and one at `ended`, so that a call that hangs shows too."""

    def __init__(self, argv: list[str]) -> None:
        self._name = f"{argv[0]}#{next(_numbers)}"
        self._began = time.monotonic()
        logger.debug("%s runs %s", self._name, _one_line(shlex.join(hide_exports(argv))))

    def ended(self, how: str, out: str = "", err: str = "") -> None:
        streams = (("stdout", out.strip()), ("stderr", err.strip()))
        said = "".join(f"; {name}: {_one_line(shorten(text, _MOST_CHARACTERS))}" for name, text in streams if text)
        logger.debug("%s %s after %.2f s%s", self._name, how, time.monotonic() - self._began, said)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


class _RunLog(logging.Handler):
    """Keeps lines until there is a file for them. A log that cannot be written never stops a run."""

    def __init__(self) -> None:
        super().__init__()
        self.path: str | None = None
        self.unsaved: deque[str] = deque(maxlen=_MOST_UNSAVED)

    def emit(self, record: logging.LogRecord) -> None:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(record.created))
        self.unsaved.append(f"{moment} {procs.host_name()}[{os.getpid()}] {record.getMessage()}\n")
        if os.environ.get("OUTLAST_DEBUG") and self.path is None:
            with contextlib.suppress(OSError):
                sys.stderr.write(self.unsaved[-1])
        if self.path:
            self.save(self.path)

    def save(self, path: str) -> None:
        lines = [self.unsaved.popleft() for _ in range(len(self.unsaved))]
        if lines:
            with contextlib.suppress(OSError):
                records.append_to(path, "".join(lines).encode())


_run_log = _RunLog()
logger.addHandler(_run_log)
logger.setLevel(logging.DEBUG)
logger.propagate = False  # or a program that logs at any level would print these


def save_to(path: str) -> None:
    """Write out the calls that were made before the run had a folder."""
    _run_log.acquire()
    try:
        _run_log.save(path)
    finally:
        _run_log.release()


def keep_saving_to(path: str) -> None:
    _run_log.path = path
