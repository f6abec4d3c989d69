"""Reading a snapshot's pickles. A run folder may be someone else's, so they can make our own records and no more."""

from __future__ import annotations

import importlib
import pickle
from typing import IO, Any

_OWN_MODULES = {
    *(f"outlast.base.{name}" for name in ("idlist", "page_cache", "paged")),
    *(f"outlast.core.{name}" for name in ("entities", "node_stats", "provenance", "slump", "state")),
    *(f"outlast.protocol.{name}" for name in ("causes", "facts", "messages", "outcomes", "plan", "resources")),
    *("outlast.protocol.provenance", "outlast.protocol.steering", "outlast.store.attempts", "outlast.store.chronicle"),
}
_CONTAINERS = {
    ("array", "array"),
    ("array", "_array_reconstructor"),
    ("collections", "Counter"),
    ("collections", "deque"),
}


def load_records(file: IO[bytes]) -> Any:
    return _RecordUnpickler(file).load()


class _RecordUnpickler(pickle.Unpickler):
    """Finds only classes, and only those that these modules define themselves."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _CONTAINERS:
            return super().find_class(module, name)
        found = vars(importlib.import_module(module)).get(name) if module in _OWN_MODULES else None
        if not isinstance(found, type) or found.__module__ != module:
            raise pickle.UnpicklingError(f"{module}.{name} is no record of a run")
        return found
