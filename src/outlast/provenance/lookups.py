"""What a scan has asked the filesystem. While the answers hold, the same script names the same files."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable
from typing import TypeVar

from . import files

T = TypeVar("T")


class Lookups:
    """Asks, and keeps each answer."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Callable[[str], object], str], object] = {}

    def still_hold(self, note: Callable[[str], None]) -> bool:
        """Asks everything again, after telling `note` of its path. Raises OSError if the filesystem fails."""
        for (question, path), answer in self._answers.items():
            note(path)
            if question(path) != answer:
                return False
        return True

    def read(self, path: str) -> files.FileVersion | None:
        return self._ask(files.read, path)

    def is_file(self, path: str) -> bool:
        return self._ask(os.path.isfile, path)

    def is_folder(self, path: str) -> bool:
        return self._ask(os.path.isdir, path)

    def is_executable(self, path: str) -> bool:
        return self._ask(_is_executable, path)

    def real_path(self, path: str) -> str:
        return self._ask(os.path.realpath, path)

    def matches(self, pattern: str) -> list[str]:
        return self._ask(_matches, pattern)

    def _ask(self, question: Callable[[str], T], path: str) -> T:
        answer = self._answers[question, path] = question(path)
        return answer


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK)


def _matches(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern))
