"""Nodes that were set aside, remembered for each site across runs. A file per node, so no locks are needed."""

from __future__ import annotations

import contextlib
import os
import time
from urllib.parse import quote

from ..base import records
from ..base.records import Json

REMEMBER_SECONDS = 24 * 3600


class NodeMemory:
    def __init__(self, site_key: str) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._folder = os.path.join(state, "outlast", "nodes", quote(site_key, safe=""))

    def recall(self) -> dict[str, Json]:
        try:
            names = sorted(name for name in os.listdir(self._folder) if name[0] != ".")
        except OSError:
            return {}
        entries = [entry for name in names for entry in records.Tail(os.path.join(self._folder, name)).read()]
        return {entry["node"]: entry for entry in entries if entry["until"] is None or entry["until"] > time.time()}

    def remember(self, node: str, why: str, expires: bool = True) -> None:
        records.make_folders(self._folder)
        now = time.time()
        entry = {"node": node, "why": why, "since": now, "until": now + REMEMBER_SECONDS if expires else None}
        records.replace_file(self._path(node), records.encode(entry))

    def forget(self, node: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(node))

    def _path(self, node: str) -> str:
        return os.path.join(self._folder, "node-" + quote(node, safe=""))
