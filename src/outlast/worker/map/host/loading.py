"""Finding a `map`'s function by its `call`."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

Function = Callable[[list[Any]], Any]


def find(folder: str, call: str) -> Any:
    """The function, or the class."""
    module, _, name = call.partition(":")
    if module in sys.modules and os.path.exists(os.path.join(folder, f"{module}.py")):
        raise ImportError(f"{module} is also a module of Python's own. Rename {module}.py")
    sys.path.insert(0, folder)
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def build(found: Any, call: str) -> Function:
    function: Function = found() if isinstance(found, type) else found
    if not callable(function):
        name = call.partition(":")[2]
        raise TypeError(f"{name} cannot be called. Name a function, or a class with `__call__(self, rows)`")
    return function
