"""The digest of the files that one of a task's `inputs` names."""

from __future__ import annotations

import functools
import glob
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..base.io.removal import is_kept_by_nfs
from ..base.io.retry import exists
from ..base.taskid import substitute
from ..protocol.messages import StageSpec
from ..protocol.plan import Stage
from . import files

# The smallest files are hashed, within these. The rest go by their sizes and modification times.
MOST_BYTES_READ, MOST_FILES_READ = files.MOST_BYTES_HASHED, 2000
_NEVER_INPUT = (".git", ".outlast", "__pycache__", ".ipynb_checkpoints")


class Pattern(NamedTuple):
    """One of `inputs`, for one task. A parameter's value is only ever text, so the two differ if that holds a `*`."""

    path: str
    glob: str

    @classmethod
    def of(cls, text: str, values: Mapping[str, str]) -> Pattern:
        if "$" not in text:
            return cls(text, text)
        escaped = {name: glob.escape(value) for name, value in values.items()}
        return cls(substitute(text, values), substitute(text, escaped))


class MissingInputError(Exception):
    """A pattern matches nothing."""


class LeftOut(NamedTuple):
    """Files that do not count where a folder or a glob holds them."""

    project: str = ""
    # Both are from the project's folder, and each also stands for all that is within it.
    globs: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()

    def covers(self, path: str) -> bool:
        return bool(self.globs or self.regexes) and bool(_regex(self).fullmatch(files.name_in(self.project, path)))


def tracked_inputs(spec: Stage | StageSpec) -> list[str]:
    """A program that is frozen runs from its copy, whatever happens to the one in the project."""
    return [text for text in spec.inputs or () if text not in (spec.code_inputs or ())]


def left_out_of(spec: Stage | StageSpec, run_folder: str) -> LeftOut:
    return LeftOut(
        spec.folder,
        tuple(spec.untracked or ()),
        (*(spec.products or ()), re.escape(files.name_in(spec.folder, run_folder))),
    )


@functools.lru_cache(256)
def _regex(left_out: LeftOut) -> re.Pattern[str]:
    def translated(text: str) -> str:
        path = os.path.normpath(os.path.join(left_out.project, os.path.expanduser(text)))
        wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
        parts = re.split(r"(\*\*/|\*\*|\*|\?)", files.name_in(left_out.project, path))
        return "".join(wildcards.get(part) or re.escape(part) for part in parts)

    choices = [*map(translated, left_out.globs), *left_out.regexes]
    return re.compile(f"(?:{'|'.join(choices)})(?:/.*)?", re.DOTALL)


class InputFiles:
    """The files that some patterns match just now. Raises MissingInputError."""

    def __init__(self, patterns: Sequence[Pattern], folder: str, left_out: LeftOut) -> None:
        self._folder = folder
        self._files = {path: status for each in patterns for path, status in _matches(each, folder, left_out)}

    @property
    def changed_at(self) -> float:
        return max((max(status.st_mtime, status.st_ctime) for status in self._files.values()), default=0)

    @functools.cached_property
    def small(self) -> dict[str, files.Stamp]:
        """The files that are hashed."""
        paths = self._smallest_first[:MOST_FILES_READ]
        totals = itertools.accumulate(self._files[path].st_size for path in paths)
        return {
            path: files.Stamp.of(self._files[path]) for path, total in zip(paths, totals) if total <= MOST_BYTES_READ
        }

    @functools.cached_property
    def _smallest_first(self) -> list[str]:
        return sorted(self._files, key=lambda path: (self._files[path].st_size, path))

    @functools.cached_property
    def digest(self) -> str:
        """In parts, like a file's: of their sizes and times, of their bytes, and of what they mean."""
        content, meaning = hashlib.sha256(), {}
        for path, text, data in self._contents():
            content.update(os.fsencode(f"{os.path.relpath(path, self._folder)}\0{text}\0"))
            is_python = data is not None and path.endswith(".py")
            meaning[path] = files.FileVersion(path, files.Stamp(0, 0), text, data or b"").meaning if is_python else text
        return f"{self._times}:{content.hexdigest()[:16]}:{self._summed(meaning)}"

    @property
    def meaning(self) -> str:
        return self.digest.rpartition(":")[2]

    def agree_with(self, digest: str) -> bool:
        """Without reading them, if none has been touched."""
        parts = set(digest.split(":"))
        return self._times in parts or not parts.isdisjoint(self.digest.split(":"))

    @functools.cached_property
    def _times(self) -> str:
        return self._summed({path: (*files.Stamp.of(each), each.st_ctime_ns) for path, each in self._files.items()})

    def _summed(self, values: Mapping[str, object]) -> str:
        named = sorted((files.name_in(self._folder, path), value) for path, value in values.items())
        return files.checksum_of(ascii(named).encode())

    def _contents(self) -> Iterator[tuple[str, str, bytes | None]]:
        """Each file, the smallest first, with the text that stands for it and, if it was read, its bytes."""
        for path in self._smallest_first:
            if path in self.small:
                with open(path, "rb") as file:
                    data = file.read()
                yield path, hashlib.sha256(data).hexdigest(), data
            else:
                yield path, f"{self._files[path].st_size} {self._files[path].st_mtime_ns}", None


def _matches(pattern: Pattern, folder: str, left_out: LeftOut) -> Iterator[tuple[str, os.stat_result]]:
    found = [named := os.path.normpath(os.path.join(folder, os.path.expanduser(pattern.path)))]
    if not exists(named):
        matches = glob.glob(os.path.join(glob.escape(folder), os.path.expanduser(pattern.glob)), recursive=True)
        found = [path for path in matches if exists(path) and "/__pycache__" not in path]
    if not found:
        raise MissingInputError(pattern.path)
    if left_out.covers(named):  # a pattern that lies wholly within those would otherwise stand for nothing
        left_out = LeftOut()
    seen: set[tuple[int, int]] = set()  # a link may lead back up
    pending = sorted(map(os.path.normpath, found), reverse=True)
    while pending:
        if left_out.covers(path := pending.pop()):
            continue
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in seen:
            seen.add((status.st_dev, status.st_ino))
            listed = (name for name in os.listdir(path) if name not in _NEVER_INPUT and not is_kept_by_nfs(name))
            names = sorted(listed, reverse=True)
            pending += filter(exists, (os.path.join(path, name) for name in names))
