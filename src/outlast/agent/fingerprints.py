"""Which code an attempt ran, where none was frozen: the program files that its script names, as they then were."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import zlib

from ..protocol.versions import fingerprint

MOST_FILES, MOST_BYTES = 16, 1 << 22  # a larger file goes by its size and time
_PATH = r"[\w./~+-]+"
_WORD = re.compile(rf"""(?:(>|-m|--config)[\s=]*["']?|(?<![\w./~+$}}-]))({_PATH})(?![\w./~+$-])""")
_PROGRAM = re.compile(r"\./.+|.+\.(py|sh|bash|[Rr]|jl|m|pl|rb|js|lua|jar|ipynb|sql|ya?ml|toml|ini|cfg)")


def programs_in(script: str) -> list[str]:
    """What looks like a program or its settings, and is not written by a redirection. Data would change by itself."""
    words = _WORD.findall(script)
    names: list[str] = []
    for before, word in words:
        if before == "-m":
            names += (word.replace(".", "/") + ending for ending in (".py", "/__main__.py"))
        elif before == "--config" or _PROGRAM.fullmatch(word):
            names.append(word)
    written = {word for before, word in words if before == ">"}
    return [name for name in dict.fromkeys(names) if name not in written][:MOST_FILES]


class Fingerprints:
    """Reads a file again only when it has changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[tuple[int, ...], int]] = {}

    def of(self, names: list[str], folder: str) -> str:
        """Empty if none of them is there."""
        checksums = {}
        for name in names:
            with contextlib.suppress(OSError):
                path = os.path.join(folder, os.path.expanduser(name))
                if (checksum := self._checksum(path)) is not None:
                    checksums[name] = checksum
        return fingerprint(checksums) if checksums else ""

    def _checksum(self, path: str) -> int | None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or (not status.st_mode & stat.S_IXUSR and not _is_text_program(path)):
            return None
        with open(path, "rb") as file:  # which makes a network filesystem look again
            status = os.fstat(file.fileno())
            signs = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if path not in self._known or self._known[path][0] != signs:
                content = file.read() if status.st_size <= MOST_BYTES else repr(signs[1:3]).encode()
                self._known[path] = signs, zlib.crc32(content)
        return self._known[path][1]


def _is_text_program(path: str) -> bool:
    """Whether a file that is not executable counts. One that is named as ./NAME needs a program's ending."""
    return "/./" not in path or bool(_PROGRAM.fullmatch(os.path.basename(path)))
