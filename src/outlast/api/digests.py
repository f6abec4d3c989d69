"""Digests of Python values that come out the same in another process, which pickles do not.

Equal values may still differ here, as tensors do. Different values never agree.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import io
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

MOST_FUNCTIONS = 1000
CACHED: Any = type(functools.cache(print))
_PLAIN = (str, bytes, int, float, bool, tuple, list, dict, set, frozenset, type(None))


class Incidental:
    """An argument that does not make a named call another."""

    def __init__(self, value: Any) -> None:
        self.value = value


def digest_of(value: object, with_code: bool = True, follows_globals: bool = True) -> str:
    """Without its code, a function counts only with the values that it has closed over."""
    try:
        return _Digester(with_code, follows_globals, set(), may_be_cyclic=False).digest(value)
    except (RecursionError, ValueError):
        return _Digester(with_code, follows_globals, set(), may_be_cyclic=True).digest(value)


class _Hasher(io.RawIOBase):
    """A file that keeps only a hash of what is written."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.hash.update(data.raw() if hasattr(data, "raw") else data)
        return 0


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles, but with sets in order, and with functions and the script's classes described."""

    def __init__(self, with_code: bool, follows_globals: bool, within: set[int], may_be_cyclic: bool) -> None:
        super().__init__(sink := _Hasher())
        self._hash, self._with_code, self._follows_globals, self._within = sink.hash, with_code, follows_globals, within
        self.fast = not may_be_cyclic  # or it would matter which equal strings are one object

    def digest(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()[:32]

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is Incidental:
            return "incidental"
        if type(value) in (set, frozenset):
            return f"{type(value).__name__} {sorted(map(self._nested, value))}"
        if isinstance(value, CACHED):
            return self._nested(value.__wrapped__)
        if isinstance(value, CodeType):
            return self._nested((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        is_a_class_by_value = isinstance(value, type) and (value.__module__ == "__main__" or "<" in value.__qualname__)
        if not (isinstance(value, FunctionType) or is_a_class_by_value):
            return None
        if id(value) in self._within:
            return "itself"
        self._within.add(id(value))
        try:
            return self._nested(self._class(value) if is_a_class_by_value else self._function(value))
        finally:
            self._within.remove(id(value))

    def _nested(self, value: object) -> str:
        return _Digester(self._with_code, self._follows_globals, self._within, not self.fast).digest(value)

    def _class(self, kind: type) -> object:
        own = {
            name: each
            for name, each in vars(kind).items()
            if isinstance(each, FunctionType) or _is_constant(name, each)
        }
        return kind.__qualname__, sorted(own.items()) if self._with_code else None

    def _function(self, function: FunctionType) -> object:
        is_by_value = function.__module__ == "__main__" or "<" in function.__qualname__
        data = (
            (list(closed_over(function)), function.__defaults__, function.__kwdefaults__, vars(function))
            if is_by_value
            else None
        )
        if not self._with_code:
            return data
        named = {}
        if self._follows_globals and is_by_value:
            names = (name for name in globals_read_by(function.__code__) if name in function.__globals__)
            named = {
                name: each
                for name in names
                if isinstance(each := function.__globals__[name], (FunctionType, CACHED, *_PLAIN))
            }
        return function.__module__, function.__qualname__, function.__code__, data, sorted(named.items())


def _is_constant(name: str, value: object) -> bool:
    return not name.startswith("_") and isinstance(value, _PLAIN)


def closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it has no value yet
            yield None


@functools.lru_cache(MOST_FUNCTIONS)
def globals_read_by(code: CodeType) -> tuple[str, ...]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in globals_read_by(each))
    return tuple(dict.fromkeys([*own, *inner]))
