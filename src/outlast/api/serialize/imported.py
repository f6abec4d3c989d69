"""Objects that cannot be pickled, and that a worker can import instead, such as a library's logger."""

from __future__ import annotations

import importlib
import io
import sys
from types import ModuleType
from typing import Any

_SCRIPT = "__main__"


def _import(module: str, name: str) -> object:
    value = getattr(importlib.import_module(module), name)
    IMPORTED.places[id(value)] = value, module, name  # since the worker takes digests of its globals too
    return value


def _bears_on_no_result(value: object) -> bool:
    """A logger, a console or a lock."""
    kind = type(value).__name__.lower()
    return kind.endswith(("log", "logger", "console", "lock")) or callable(getattr(value, "warning", None))


class Imported:
    """A worker then has its own module's object, as one of `multiprocessing`'s has."""

    def __init__(self) -> None:
        self.places: dict[int, tuple[object, str, str]] = {}  # by id. The object is held, so that its id stays its own

    def reduced(self, value: object) -> tuple[Any, ...] | None:
        place = self.places.get(id(value))
        return place and (_import, place[1:])

    def add(self, value: object, workers_import_the_script: bool) -> bool:
        """Whether it can go by its name. What the program has changed in it is then lost, so not every object may.

        Where workers import the script, they make the same changes. But each would open a file anew.
        """
        if isinstance(value, io.IOBase) or not (workers_import_the_script or _bears_on_no_result(value)):
            return False
        modules = [(name, each) for name, each in list(sys.modules.items()) if isinstance(each, ModuleType)]
        homes = [(name, module) for name, module in modules if module is not sys.modules[_SCRIPT]]
        homes += [(_SCRIPT, sys.modules[_SCRIPT])] * workers_import_the_script
        for home, module in homes:
            for name, each in list(vars(module).items()):
                if each is value and not name.startswith("_"):
                    self.places[id(value)] = value, home, name
                    return True
        return False


IMPORTED = Imported()
