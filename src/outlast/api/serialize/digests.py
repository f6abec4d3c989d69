"""Digests of Python values that come out the same in another process, which pickles do not.

Equal values may still differ here, as tensors do. Different values never agree.
"""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import io
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ...provenance.variables import is_incidental
from .imported import IMPORTED

MOST_FUNCTIONS = 1000
CACHED: Any = type(functools.cache(print))
_PLAIN = (str, bytes, int, float, bool, tuple, list, dict, set, frozenset, type(None))


class Incidental:
    """An argument that does not make a named call another, except by the `variables` that it stands for."""

    def __init__(self, value: Any, variables: Sequence[str] = ()) -> None:
        self.value, self.variables = value, variables


def digest_of(
    value: object, with_code: bool = True, follows_globals: bool = True, variables: set[str] | None = None
) -> str:
    """Without its code, a function counts only with the values that it has closed over.

    Unless it `follows_globals`, the digest holds in this process alone, and a class that is defined again is another.
    The names of the environment variables that its code may read are added to `variables`.
    """
    variables = set() if variables is None else variables
    try:
        return _Digester(with_code, follows_globals, {}, variables, may_be_cyclic=False).digest(value)
    except (RecursionError, ValueError):
        return _Digester(with_code, follows_globals, {}, variables, may_be_cyclic=True).digest(value)


class _Hasher(io.RawIOBase):
    """A file that keeps only a hash of what is written."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.hash.update(data.raw() if hasattr(data, "raw") else data)
        return 0


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles, but with sets in order, and with functions and the script's classes described."""

    def __init__(
        self, with_code: bool, follows_globals: bool, seen: dict[object, int], variables: set[str], may_be_cyclic: bool
    ) -> None:
        super().__init__(sink := _Hasher())
        self._hash, self._with_code, self._follows_globals, self._seen = sink.hash, with_code, follows_globals, seen
        self._variables = variables
        self.fast = not may_be_cyclic  # or it would matter which equal strings are one object

    def digest(self, value: object) -> str:
        self.dump(value)
        return self._hash.hexdigest()[:32]

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is Incidental:
            self._variables.update(value.variables)
            return "incidental"
        if imported := IMPORTED.reduced(value):
            return f"imported {imported[1]}"
        if type(value) in (set, frozenset):
            return f"{type(value).__name__} {sorted(map(self._nested, value))}"
        if isinstance(value, CACHED):
            return self._nested(value.__wrapped__)
        if isinstance(value, CodeType):
            self._variables.update(_variables_in(value))
            return self._nested((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        if not (isinstance(value, FunctionType) or (isinstance(value, type) and not goes_by_name(value))):
            return None
        if isinstance(value, type) and not self._follows_globals:
            return f"class {id(value)}"
        if value in self._seen:
            return f"again {self._seen[value]}"
        self._seen[value] = len(self._seen)
        return self._nested(self._class(value) if isinstance(value, type) else self._function(value))

    def _nested(self, value: object) -> str:
        return _Digester(self._with_code, self._follows_globals, self._seen, self._variables, not self.fast).digest(
            value
        )

    def _class(self, kind: type) -> object:
        methods = [(name, method) for name, each in sorted(vars(kind).items()) for method in _methods_in(each)]
        constants = {name: each for name, each in vars(kind).items() if name[0] != "_" and isinstance(each, _PLAIN)}
        if issubclass(kind, enum.Enum):
            constants |= {name: member.value for name, member in kind.__members__.items()}
        if not self._with_code:
            methods = [(name, method) for name, method in methods if method.__closure__]
        return kind.__qualname__, kind.__bases__, methods, sorted(constants.items())

    def _function(self, function: FunctionType) -> object:
        data, named = None, {}
        if not goes_by_name(function):
            data = list(closed_over(function)), function.__defaults__, function.__kwdefaults__, vars(function)
            if self._follows_globals:
                named = {name: function.__globals__.get(name) for name in globals_read_by(function.__code__)}
        return (function.__module__, function.__qualname__, function.__code__, data, named) if self._with_code else data


def goes_by_name(value: FunctionType | type) -> bool:
    """Whether another process can import it. What a decorator has made may only bear the name of one that can."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    is_importable = found is value and value.__module__ != "__main__" and not is_sent_by_value(value.__module__)
    return value.__module__ == "builtins" or is_importable


def is_sent_by_value(module: str) -> bool:
    """Whether the program has asked cloudpickle to, for this module or for a package that holds it."""
    return any(f"{module}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value())


def _variables_in(code: CodeType) -> list[str]:
    """Code that came by value has no source to read, so any of its strings is taken for a name if it uses `environ`."""
    if {"environ", "getenv"}.isdisjoint(code.co_names):
        return []
    return [
        each for each in code.co_consts if isinstance(each, str) and each.isidentifier() and not is_incidental(each)
    ]


def _methods_in(attribute: object) -> list[FunctionType]:
    held = [attribute]
    if isinstance(attribute, property | staticmethod | classmethod | functools.cached_property):
        held = [getattr(attribute, name, None) for name in ("fget", "fset", "__func__", "func")]
    return [each for each in held if isinstance(each, FunctionType)]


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
