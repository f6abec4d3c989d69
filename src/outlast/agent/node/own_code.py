"""The agent's own code, as it was when the agent started.

The agent starts programs of ours all through its life, and outlast may be upgraded in place meanwhile. A program of
the new release would not understand this agent, so they are all run from a copy.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ...base.io.records import replace_file
from ...protocol.programs import code_root, python_command
from .. import bundle
from .scratch import Scratch

_FIRST_ZIP_DATE = (1980, 1, 1, 0, 0, 0)


class _Module(NamedTuple):
    """One of our files."""

    path: Path
    modified: float
    source: bytes
    compiled: bytes  # empty if Python has not cached it


class OwnCode:
    """Reads the code in the background, and writes the copy when it is first needed."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._modules: list[_Module] | None = None
        self._reading = threading.Thread(target=self._read, daemon=True)
        self._reading.start()

    def command(self, module: str, isolated: bool = True) -> list[str]:
        return python_command(sys.executable, module, isolated, self.root())

    def root(self) -> str:
        """What to import it from. A bundle never changes, so it needs no copy."""
        return code_root() if bundle.is_bundled() else self.copy_in(self._scratch.folder())

    def copy_in(self, folder: str) -> str:
        path = os.path.join(folder, "outlast.zip")
        if not os.access(path, os.R_OK):
            replace_file(path, self._archive)
        return path

    def _read(self) -> None:
        if not bundle.is_bundled():
            with contextlib.suppress(OSError):  # then it is read when it is needed
                self._modules = list(map(_read_module, bundle.modules()))

    @functools.cached_property
    def _archive(self) -> bytes:
        import zipfile  # slow to load, and most agents never need it

        if bundle.is_bundled():
            return bundle.bundle()
        self._reading.join()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for path, modified, source, compiled in self._modules or map(_read_module, bundle.modules()):
                # Python uses the compiled form only if it has the source's date and size.
                name = str(path.relative_to(bundle.PACKAGE.parent))
                date = max(time.localtime(modified)[:6], _FIRST_ZIP_DATE)
                archive.writestr(zipfile.ZipInfo(name, date), source)
                if compiled:
                    archive.writestr(zipfile.ZipInfo(name + "c", date), compiled)
        return buffer.getvalue()


def _read_module(path: Path) -> _Module:
    source, compiled = path.read_bytes(), b""
    with contextlib.suppress(OSError):
        compiled = Path(importlib.util.cache_from_source(str(path))).read_bytes()
    if path == bundle.PACKAGE / "__init__.py":  # a user's function may import the parts that are not bundled
        source += f"\n__path__.append({str(bundle.PACKAGE)!r})\n".encode()
    return _Module(path, path.stat().st_mtime, source, compiled)
