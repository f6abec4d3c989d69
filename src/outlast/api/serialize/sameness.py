"""Tells that a function would pickle as it did before, at a tenth of the cost of pickling it."""

from __future__ import annotations

import operator
from types import BuiltinFunctionType, FunctionType, ModuleType

from .digests import closed_over, globals_read_by, goes_by_name, is_sent_by_value

_UNCHANGING = (int, float, str, bytes, bool, type(None))


class FunctionState:
    """Every object that a function's pickle is made of. It matches nothing if one of them can change in place."""

    def __init__(self, function: object) -> None:
        self._objects: list[object] = []
        self._is_whole = self._add(function)

    def matches(self, other: FunctionState) -> bool:
        ours, theirs = self._objects, other._objects
        return self._is_whole and other._is_whole and len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))

    def _add(self, value: object) -> bool:
        is_again = type(value) is FunctionType and any(each is value for each in self._objects)
        self._objects.append(value)
        if type(value) is ModuleType:
            return not is_sent_by_value(value.__name__)
        if type(value) in _UNCHANGING or is_again:
            return True
        if isinstance(value, BuiltinFunctionType):
            return isinstance(value.__self__, ModuleType)
        if not isinstance(value, FunctionType | type):
            return False
        if goes_by_name(value):
            return True
        if not isinstance(value, FunctionType) or vars(value) or value.__kwdefaults__:
            return False
        self._objects.append(value.__code__)
        named = map(value.__globals__.get, globals_read_by(value.__code__))
        return all(map(self._add, [*named, *closed_over(value), *(value.__defaults__ or ())]))
