"""A task's `inputs`, as one digest. Run as `inputs ORDER COMMAND...`, it takes that digest and then becomes the task.

ORDER is a file that holds the patterns. The digest is written beside it.
"""

from __future__ import annotations

import glob
import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..base import signals
from ..base.patience import exists
from ..base.taskid import substitute
from .signatures import MISSING_INPUT

if TYPE_CHECKING:
    from _hashlib import HASH

DIGEST_SUFFIX = ".digest"
# Of one task's inputs, the smallest are read, within these. The rest go by their sizes and times of change.
MOST_BYTES_READ, MOST_FILES_READ = 64 << 20, 2000
_NEVER_INPUT = (".git", ".outlast", "__pycache__", ".ipynb_checkpoints")


class Pattern(NamedTuple):
    """One of `inputs`, for one task. A parameter's value is only ever text, so the two differ if that holds a `*`."""

    path: str
    glob: str


class Inputs(NamedTuple):
    """A task's inputs as they are now."""

    digest: str
    changed_at: float  # the latest of them


class MissingInputError(Exception):
    """A pattern matches nothing."""


def patterns_for(inputs: list[str], params: Mapping[str, str]) -> list[Pattern]:
    escaped = {name: glob.escape(value) for name, value in params.items()}
    return [Pattern(substitute(text, params), substitute(text, escaped)) for text in inputs]


class InputReader:
    """Reads each file once, however many tasks name it."""

    def __init__(self) -> None:
        self._matches: dict[tuple[str, Pattern], dict[str, os.stat_result]] = {}
        self._checksums: dict[str, str] = {}
        self._digests: dict[tuple[str, tuple[Pattern, ...]], Inputs] = {}

    def read(self, patterns: list[Pattern], folder: str) -> Inputs:
        key = folder, tuple(patterns)
        if key not in self._digests:
            files: dict[str, os.stat_result] = {}
            for pattern in patterns:
                if (folder, pattern) not in self._matches:
                    self._matches[folder, pattern] = dict(_files(pattern, folder))
                files.update(self._matches[folder, pattern])
            self._digests[key] = self._digest(files, folder)
        return self._digests[key]

    def _digest(self, files: dict[str, os.stat_result], folder: str) -> Inputs:
        digest, total = _sha256(b""), 0
        for count, (path, status) in enumerate(sorted(files.items(), key=lambda each: (each[1].st_size, each[0]))):
            total += status.st_size
            is_read = total <= MOST_BYTES_READ and count < MOST_FILES_READ
            content = self._checksum(path) if is_read else f"{status.st_size} {status.st_mtime_ns}"
            digest.update(os.fsencode(f"{os.path.relpath(path, folder)}\0{content}\0"))
        changed_at = max((max(status.st_mtime, status.st_ctime) for status in files.values()), default=0)
        return Inputs(digest.hexdigest()[:16], changed_at)

    def _checksum(self, path: str) -> str:
        if path not in self._checksums:
            with open(path, "rb") as file:
                self._checksums[path] = _sha256(file.read()).hexdigest()
        return self._checksums[path]


def _sha256(data: bytes) -> HASH:
    import hashlib  # slow to load, and an agent wants only the names in this file

    return hashlib.sha256(data)


def _files(pattern: Pattern, folder: str) -> Iterator[tuple[str, os.stat_result]]:
    found = [os.path.join(folder, os.path.expanduser(pattern.path))]
    if not exists(found[0]):
        matches = glob.glob(os.path.join(glob.escape(folder), os.path.expanduser(pattern.glob)), recursive=True)
        found = [path for path in matches if exists(path) and "/__pycache__" not in path]
    if not found:
        raise MissingInputError(pattern.path)
    seen: set[tuple[int, int]] = set()  # a link may lead back up
    pending = sorted(map(os.path.normpath, found), reverse=True)
    while pending:
        status = os.stat(path := pending.pop())
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            names = sorted(set(os.listdir(path)).difference(_NEVER_INPUT), reverse=True)
            pending += filter(exists, (os.path.join(path, name) for name in names))


def take_digest(order: str) -> str:
    with open(order) as file:
        patterns = list(map(Pattern._make, json.load(file)))
    digest = InputReader().read(patterns, os.getcwd()).digest
    with open(draft := f"{order}.{os.getpid()}", "w") as file:  # with `launch: per_gpu` several do this at once
        file.write(digest)
    os.replace(draft, order + DIGEST_SUFFIX)
    return digest


def main() -> None:
    order, *command = sys.argv[1:]
    try:
        take_digest(order)
        signals.reset_before_exec()
        os.execvp(command[0], command)
    except MissingInputError as error:
        sys.exit(f"{MISSING_INPUT} {error}")
    except OSError as error:
        sys.exit(f"outlast: could not start the task on its `inputs`: {error}")
