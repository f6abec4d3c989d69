"""The project's files that a Python process opens. Each one's digest is taken just before the process reads it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..protocol.provenance import SPOILED
from ..protocol.worker import MOST_DATA_FILES, FilesRead, Watched
from . import files, variables


class ReadLog:
    """It listens to Python's audit events, so it misses what compiled libraries and other processes open."""

    def __init__(self, watched: Watched, tell: Callable[[FilesRead], None]) -> None:
        """Data files count only within the projects. Modules count wherever they are, unless they are installed."""
        self._projects, self._run_folder, self._tell = list(watched.projects), watched.run_folder, tell
        self._script = ""
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._busy = threading.local()  # taking a digest opens the file too
        self._read: dict[str, tuple[files.Stamp, str]] = {}
        self._written: set[str] = set()
        self._data_files = 0

    def start(self) -> None:
        sys.addaudithook(self._hear)

    def take_script(self, path: str) -> None:
        """The program that sends calls. Its functions come by value, so only the files beside it count."""
        self._script = path
        self._projects.append(os.path.dirname(path))

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event in ("os.rename", "import"):  # an import names a file only for a compiled module
            self._note(arguments[1], is_written=event == "os.rename")

    def _note(self, name: Any, is_written: bool) -> None:
        if name is None or isinstance(name, int) or getattr(self._busy, "is_set", False) or os.getpid() != self._pid:
            return
        self._busy.is_set = True
        try:
            with self._lock, contextlib.suppress(OSError, ValueError, TypeError):  # the caller meets that fault itself
                self._note_path(os.path.abspath(os.fsdecode(name)), is_written)
        finally:
            self._busy.is_set = False

    def _note_path(self, path: str, is_written: bool) -> None:
        if path.endswith(".pyc") and not is_written:  # Python opens no source whose compiled form is up to date
            path = importlib.util.source_from_cache(path)
        if path in self._written or not self._counts(path):
            return
        if not is_written:
            self._note_read(path)
        elif len(self._written) < MOST_DATA_FILES or path in self._read:
            self._written.add(path)
            self._tell(FilesRead({}, [], [path]))

    def _counts(self, path: str) -> bool:
        if files.is_within(path, self._run_folder) or "/__pycache__/" in path or path == self._script:
            return False
        project = next((each for each in self._projects if files.is_within(path, each)), None)
        if project is None:
            return _is_a_module(path) and not files.is_installed(path, self._projects[0])
        is_hidden = "/." in os.path.dirname(path.removeprefix(project))  # such as .git and .cache
        return not (is_hidden or files.is_installed(path, project))

    def _note_read(self, path: str) -> None:
        if path in self._read:
            stamp, digest = self._read[path]
            if files.stamp_now(path) != stamp and (file := files.read(path)) and not file.agrees_with(digest):
                self._tell(FilesRead({path: SPOILED}, [], []))  # the process has now seen two versions of it
        elif self._data_files >= MOST_DATA_FILES and not _is_a_module(path):
            self._data_files += 1
            if self._data_files == MOST_DATA_FILES + 1:
                self._tell(FilesRead({}, [], [], is_incomplete=True))
        elif file := files.read(path):
            self._data_files += not _is_a_module(path)
            self._read[path] = file.stamp, file.digest
            names = variables.read_by_python(file.content.decode(errors="replace"))
            self._tell(FilesRead({path: file.digest}, names, []))


def _is_a_module(path: str) -> bool:
    return path.endswith((".py", ".so"))
