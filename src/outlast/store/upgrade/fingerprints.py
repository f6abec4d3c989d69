"""What run folders of format 1 recorded in place of manifests, taken again in the same way for a comparison."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
import zlib
from collections.abc import Iterator

from ...base.text import some_of
from ...protocol.body import Map
from ...protocol.plan import Stage
from ...protocol.provenance import Change, ChangeKind, fingerprint, is_of_the_same_files

_MOST_FILES, _MOST_BYTES = 16, 1 << 22
_WORD = re.compile(r"""(?:(>|-m|--config)[\s=]*["']?|(?<![\w./~+$}-]))([\w./~+-]+)(?![\w./~+$-])""")
_PROGRAM = re.compile(r"\./.+|.+\.(py|sh|bash|[Rr]|jl|m|pl|rb|js|lua|jar|ipynb|sql|ya?ml|toml|ini|cfg)")
_VARIABLE_BITS = 0xFFFF


def changed_variables(checksums: tuple[tuple[str, int], ...]) -> Iterator[Change]:
    """Of those that a batch script named."""
    for name, checksum in checksums:
        now = zlib.crc32(os.environ.get(name, "").encode(errors="replace")) & _VARIABLE_BITS
        if now != checksum:
            yield Change(ChangeKind.CHANGED, f"${name}", str(now))


def programs_of(spec: Stage, script: str) -> list[str]:
    """The names that a fingerprint was taken of, if they were there."""
    if isinstance(spec.body, Map):
        module = spec.body.call.partition(":")[0].replace(".", "/")
        return [f"{module}.py", f"{module}/__init__.py"]
    words = _WORD.findall(script)
    names: list[str] = []
    for before, word in words:
        if before == "-m":
            names += (word.replace(".", "/") + ending for ending in (".py", "/__main__.py"))
        elif before == "--config" or _PROGRAM.fullmatch(word):
            names.append(word)
    written = {word for before, word in words if before == ">"}
    return [name for name in dict.fromkeys(names) if name not in written][:_MOST_FILES]


def changed_programs(recorded: str, names: tuple[str, ...], folder: str) -> Change | None:
    """Some of the files may have appeared only later, so each subset is tried until the names are the recorded ones."""
    checksums = {name: found for name in names if (found := _checksum(folder, name)) is not None}
    for count in range(len(checksums), 0, -1):
        for subset in itertools.combinations(checksums, count):
            now = fingerprint({name: checksums[name] for name in subset})
            if is_of_the_same_files(now, recorded):
                subject = subset[0] if count == 1 else f"one of {some_of(subset)}"
                return None if now == recorded else Change(ChangeKind.CHANGED, subject, now)
    return Change(ChangeKind.GONE, "a program that the script names")


def _checksum(folder: str, name: str) -> int | None:
    path = os.path.join(folder, os.path.expanduser(name))
    with contextlib.suppress(OSError):
        status = os.stat(path)
        is_a_program = status.st_mode & stat.S_IXUSR or "/./" not in path or _PROGRAM.fullmatch(os.path.basename(path))
        if stat.S_ISREG(status.st_mode) and is_a_program:
            with open(path, "rb") as file:
                is_read = status.st_size <= _MOST_BYTES
                return zlib.crc32(file.read() if is_read else repr((status.st_size, status.st_mtime_ns)).encode())
    return None
