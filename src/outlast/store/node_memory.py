"""Nodes that were quarantined, remembered for each site across runs. A file per node, so no locks are needed."""

import contextlib
import os
import time
from dataclasses import dataclass
from urllib.parse import quote

from ..base.io import records
from ..protocol.codec import Record

REMEMBER_SECONDS = 24 * 3600


@dataclass
class RememberedNode(Record):
    """A node that later runs keep off, until then or for good."""

    node: str
    why: str
    since: float
    until: float | None


class NodeMemory:
    """One user's list for one site."""

    def __init__(self, site_key: str) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._folder = os.path.join(state, "outlast", "nodes", quote(site_key, safe=""))

    def recall(self) -> dict[str, RememberedNode]:
        try:
            names = sorted(name for name in os.listdir(self._folder) if name[0] != ".")
        except OSError:
            return {}
        stored = [data for name in names for data in records.Tail(os.path.join(self._folder, name)).read()]
        entries = map(RememberedNode.from_json, stored)
        return {entry.node: entry for entry in entries if entry.until is None or entry.until > time.time()}

    def remember(self, node: str, why: str, expires: bool = True) -> None:
        records.make_folders(self._folder)
        now = time.time()
        entry = RememberedNode(node, why, now, now + REMEMBER_SECONDS if expires else None)
        records.replace_file(self._path(node), records.encode(entry.to_json()))

    def forget(self, node: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(node))

    def _path(self, node: str) -> str:
        return os.path.join(self._folder, "node-" + quote(node, safe=""))
