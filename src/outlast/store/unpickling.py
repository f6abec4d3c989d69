"""Reading a snapshot's pickles. A run folder may be someone else's, so they can make our own records and no more."""

from __future__ import annotations

import contextlib
import importlib
import pickle
from typing import IO, Any

# None of these modules does any input or output, so making one of their classes has no effect.
_RECORD_PACKAGES = ("outlast.base.compact.", "outlast.core.state.", "outlast.protocol.")
_RECORD_MODULES = ("outlast.store.attempts", "outlast.store.timeline")
_CONTAINERS = {
    ("array", "array"),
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
        found = None
        if module.startswith(_RECORD_PACKAGES) or module in _RECORD_MODULES:
            with contextlib.suppress(ImportError):
                found = vars(importlib.import_module(module)).get(name)
        if not isinstance(found, type) or found.__module__ != module:
            raise pickle.UnpicklingError(f"{module}.{name} is not one of a run's records")
        return found
