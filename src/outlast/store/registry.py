"""Where one user's runs are, in every folder. A file for each, so no locks are needed."""

from __future__ import annotations

import contextlib
import hashlib
import os

from ..base.io import records
from ..rundir.folder import RunFolder


def _folder() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "outlast", "runs")


def _entry(path: str) -> str:
    return os.path.join(_folder(), hashlib.sha256(os.fsencode(path)).hexdigest()[:20])


def remember(run: RunFolder) -> None:
    """A home folder that is full or read-only stops no run."""
    with contextlib.suppress(OSError):
        records.make_folders(_folder())
        records.replace_file(_entry(run.path), records.encode(run.path))


def forget(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_entry(path))


def paths() -> list[str]:
    """Some may be gone, or on a disk that this host does not have."""
    try:
        names = sorted(name for name in os.listdir(_folder()) if name[0] != ".")
    except OSError:
        return []
    return [path for name in names for path in records.Tail(os.path.join(_folder(), name)).read()]
