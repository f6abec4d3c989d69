"""Pickling that treats the script's own functions, classes and globals as the standard library's executors do.

cloudpickle sends them by value, each function with a private copy of the globals that it names. In a worker they go
into a real `__main__` instead. So a function sees what the initializer has set, and `multiprocessing` finds it by name.
"""

from __future__ import annotations

import enum
import functools
import io
import marshal
import pickle
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from .digests import CACHED, digest_of
from .imported import IMPORTED

_MISSING = object()
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on reference counts


class _ScriptGlobals:
    """Stands for the globals of `__main__`, wherever it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_here, ()


def _globals_here() -> dict[str, Any]:
    return SCRIPT.begin_loading()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _marshalled(code: CodeType) -> bytes:
    try:
        return marshal.dumps(code, _MARSHAL_VERSION)
    except ValueError:  # from Python 3.14 on, a slice can be a constant, which only the newest version holds
        return marshal.dumps(code)


def _is_named_in_script(value: Any) -> bool:
    return (
        isinstance(value, FunctionType | type | CACHED)
        and value.__module__ == "__main__"
        and getattr(sys.modules["__main__"], value.__qualname__, None) is value
    )


class Sender(cloudpickle.Pickler):  # type: ignore[misc]
    """For what a program sends to its workers."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _ScriptGlobals()
        self._named: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if _is_named_in_script(value):
            self._named[value.__qualname__] = value
        if isinstance(value, CodeType):  # with its file's name, for tracebacks
            return marshal.loads, (_marshalled(value),)
        if isinstance(value, CACHED) and value.__module__ == "__main__":  # which pickles by its name alone
            return _cached, (value.__wrapped__, value.cache_parameters())
        return IMPORTED.reduced(value) or super().reducer_override(value)

    def send(self, value: object) -> None:
        self.dump(value)
        if self._named:
            self.dump(self._named.copy())


class _Replier(cloudpickle.Pickler):  # type: ignore[misc]
    """What came from the script goes back by name, so that the program gets its own classes."""

    def reducer_override(self, value: Any) -> Any:
        if _is_named_in_script(value) and SCRIPT.was_sent(value.__qualname__):
            return NotImplemented
        return super().reducer_override(value)


def dump_result(value: object) -> bytes:
    if type(value) in (int, float, str, bytes, bool) or value is None:
        return pickle.dumps(value)
    _Replier(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class ScriptModule:
    """A worker's `__main__`.

    A global, or a class's attribute, keeps what the worker has made of it until the program sends another value.
    A holder is what has such names: the module itself, or one of its classes.
    """

    def __init__(self) -> None:
        self.changes = 0  # how often a load has replaced a value that was here
        self.follows_changes = True  # False in a worker that makes only one call, and so sees no change
        self._sent: dict[tuple[object, str], str] = {}  # by holder and name: a digest of the program's last value
        self._classes: list[type] = []
        self._before: dict[Any, dict[str, Any]] | None = None  # each holder's attributes, before this load

    def was_sent(self, name: str) -> bool:
        return (sys.modules["__main__"], name) in self._sent

    def begin_loading(self) -> dict[str, Any]:
        script = sys.modules["__main__"]
        if self._before is None:
            self._before = {holder: dict(vars(holder)) for holder in (script, *self._classes)}
        return vars(script)

    def load(self, unpickler: pickle.Unpickler, file: io.BytesIO, is_as_before: bool = False) -> Any:
        """What a `Sender` has sent. `is_as_before` if these bytes were loaded since the last of the `changes`."""
        if self._classes:  # loading one again sets its attributes
            self.begin_loading()
        try:
            value = unpickler.load()
            if file.read(1):
                file.seek(-1, io.SEEK_CUR)
                self.begin_loading().update(named := unpickler.load())
                self._classes += [
                    each for each in named.values() if isinstance(each, type) and each not in self._classes
                ]
            return value
        finally:
            if self._before is not None:
                for holder in (sys.modules["__main__"], *self._classes):
                    self._keep_our_own(holder, self._before.get(holder, {}), is_as_before or not self.follows_changes)
                self._before = None

    def _keep_our_own(self, holder: object, before: dict[str, Any], is_same: bool) -> None:
        """Undo what a load has set, wherever the program sent the same value as the last time."""
        loaded = {name: value for name, value in vars(holder).items() if before.get(name, _MISSING) is not value}
        for name, value in loaded.items():
            is_code = isinstance(holder, type) and (name.startswith("__") or hasattr(value, "__get__"))
            is_a_sentinel = type(value) is object  # it has only its identity, which a digest cannot tell
            if is_code or is_a_sentinel or isinstance(holder, enum.EnumMeta):
                continue
            last = self._sent.get((holder, name))
            digest = self._sent[holder, name] = (last or "") if is_same else digest_of(value, follows_globals=False)
            is_a_placeholder = last is None and value is None
            if name in before and (digest == last or is_a_placeholder):
                setattr(holder, name, before[name])
            elif name in before:
                self.changes += 1


SCRIPT = ScriptModule()
