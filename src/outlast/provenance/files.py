"""A file's digest, and whether the file is the user's own or an installed one.

A digest has parts, joined by colons. The last stands for what the file means: its syntax tree if it is Python, and
otherwise its bytes. Two digests agree if any of their parts do. So the same bytes agree under Pythons that parse them
differently, and an edit of comments or layout changes nothing.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
import sys
from typing import NamedTuple

from ..base.io.retry import may_pass
from ..protocol.programs import code_root
from . import python

MOST_BYTES_HASHED = 64 << 20  # a larger file goes by its size and modification time
_MOST_BYTES_REREAD = 1 << 20  # a larger file is hashed again only when its size or times have changed
_DIGITS = 16
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/", "/lib/", "/lib64/", "/etc/", "/opt/", "/dev/", "/proc/", "/sys/")
_PYTHON_SHEBANG = re.compile(rb"#![^\n]*\bpython")


class Stamp(NamedTuple):
    """It changes when the file is written."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, status.st_mtime_ns)


class FileVersion(NamedTuple):
    """A regular file, as it was when it was read."""

    path: str
    stamp: Stamp
    checksum: str  # of its bytes
    content: bytes = b""  # empty for a large file

    @property
    def is_python(self) -> bool:
        return bool(self.content) and (self.path.endswith(".py") or bool(_PYTHON_SHEBANG.match(self.content)))

    @property
    def module(self) -> python.Module:
        return python.parse(self.checksum, self.content)

    @property
    def meaning(self) -> str:
        if self.is_python or (self.path.endswith(".py") and not self.stamp.size):
            return self.module.digest
        return self.checksum

    @property
    def digest(self) -> str:
        return self.checksum if self.meaning == self.checksum else f"{self.checksum}:{self.meaning}"

    def agrees_with(self, digest: str) -> bool:
        """Without the cost of parsing, if the bytes are the same."""
        parts = digest.split(":")
        return self.checksum in parts or self.meaning in parts


def checksum_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def read(path: str) -> FileVersion | None:
    """None unless it is a regular file that can be read. Raises OSError if the filesystem fails."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would disturb its other end
            return None
        with open(path, "rb", buffering=0) as file:  # opening makes a network filesystem look again
            status = os.fstat(file.fileno())
            stamp = Stamp.of(status)
            if stamp.size <= _MOST_BYTES_REREAD:
                content = file.readall()
                return FileVersion(path, stamp, checksum_of(content), content)
        return FileVersion(path, stamp, _checksum_of_large(path, stamp, status.st_ctime_ns))
    except (OSError, ValueError) as error:
        if may_pass(error):
            raise
        return None


@functools.lru_cache(1024)
def _checksum_of_large(path: str, stamp: Stamp, _changed_ns: int) -> str:
    if stamp.size > MOST_BYTES_HASHED:
        return checksum_of(repr(tuple(stamp)).encode())
    with open(path, "rb") as file:
        return checksum_of(file.read())


def stamp_now(path: str) -> Stamp | None:
    """None if the file is gone."""
    try:
        return Stamp.of(os.stat(path))
    except OSError:
        return None


def is_within(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))


def name_in(project: str, path: str) -> str:
    """How a record names a file. The name of a project's file still holds when the project is moved or copied."""
    return path.removeprefix(os.path.join(project, "")) if is_within(path, project) else path


def is_installed(path: str, project: str) -> bool:
    """Whether it belongs to the system, a virtual environment, a conda environment or outlast."""
    if "/site-packages/" in path or "/dist-packages/" in path:
        return True
    if path.startswith((f"{sys.base_prefix}/lib/python", f"{code_root()}/outlast/", f"{code_root()}/hydra_plugins/")):
        return True
    if path.startswith(_SYSTEM_FOLDERS) and not is_within(path, project):
        return True
    return _is_in_an_environment(os.path.dirname(path), project)


@functools.lru_cache(4096)
def _is_in_an_environment(folder: str, project: str) -> bool:
    if folder == project or is_within(project, folder) or folder == os.path.dirname(folder):
        return False
    is_one = any(os.path.exists(os.path.join(folder, name)) for name in ("pyvenv.cfg", "conda-meta"))
    return is_one or _is_in_an_environment(os.path.dirname(folder), project)
