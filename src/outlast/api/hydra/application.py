"""Under Hydra's own launcher, a job finds all that the application's top level has done. So a worker imports it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import hydra

_NOT_MAIN = (
    "__mp_main__"  # the name that `multiprocessing` gives a script too, so its guard keeps `main()` from running
)


class _MainWasCalled(BaseException):
    """Ends the import of a script that has no such guard."""


def importer_of(function: Callable[..., object]) -> Callable[[], None] | None:
    """For a worker to call. None if the task function is in no file of its own, as in a notebook."""
    name, script = getattr(function, "__module__", "") or "", sys.modules["__main__"]
    if name != "__main__":
        is_importable = getattr(sys.modules.get(name), "__spec__", None) and _can_be_found(name)
        return functools.partial(_import_module, name) if is_importable else None
    if not os.path.isfile(path := getattr(script, "__file__", "")):
        return None
    sys.modules.setdefault(_NOT_MAIN, script)  # for the classes of what a job returns
    spec = getattr(script, "__spec__", None)
    return functools.partial(_import_script, os.path.abspath(path), spec and spec.name)


def _can_be_found(name: str) -> bool:
    """A module may have been loaded from a path that no other process knows."""
    package = name.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) for finder in finders)


def _import_module(name: str) -> None:
    with _without_running_main():
        importlib.import_module(name)


def _import_script(path: str, module_name: str | None) -> None:
    """Into the worker's `__main__`. The values that the program sends then take the place of those here."""
    script = sys.modules[_NOT_MAIN] = sys.modules["__main__"]
    if module_name:  # it was started with -m, and so are the ranks that Lightning starts
        script.__spec__ = importlib.machinery.ModuleSpec(module_name, None, origin=path)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    script.__name__ = _NOT_MAIN
    try:
        with _without_running_main():
            exec(code, vars(script))
    finally:
        script.__name__ = "__main__"


@contextlib.contextmanager
def _without_running_main() -> Iterator[None]:
    real, is_importing = hydra.main, True

    def main(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        def decorate(function: Any) -> Any:
            decorated = real(*args, **kwargs)(function)

            @functools.wraps(function)
            def guarded(*given: Any, **named: Any) -> Any:
                if is_importing and not (given or named):
                    raise _MainWasCalled
                return decorated(*given, **named)

            return guarded

        return decorate

    hydra.main = main
    try:
        with contextlib.suppress(_MainWasCalled):
            yield
    finally:
        hydra.main, is_importing = real, False
