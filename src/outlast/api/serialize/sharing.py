"""Whether values that were pickled apart hold an object in common, as a model and its optimizer do."""

from __future__ import annotations

import enum
import io
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .pickling import Sender

_UNCHANGING = (str, bytes, tuple, frozenset, enum.Enum, CodeType, BuiltinFunctionType, ModuleType)


class Pickled(NamedTuple):
    """A pickle, and the objects that are in it."""

    data: bytes
    objects: dict[int, tuple[int, Any]]  # by id, as a pickler's memo has them

    @classmethod
    def by(cls, sender: Sender, file: io.BytesIO, value: object) -> Pickled:
        sender.send(value)
        return cls(file.getvalue(), sender.memo.copy())

    @classmethod
    def of(cls, value: object) -> Pickled:
        return cls.by(Sender(file := io.BytesIO()), file, value)


def share_something(parts: list[Pickled]) -> bool:
    """Whether a mutable object is in more than one part, so that unpickling them apart would make two of it.

    Classes, functions and what those hold do not count, since a worker has one of each.
    """
    seen: set[int] = set()
    shared: dict[int, Any] = {}
    for part in parts:
        shared |= {key: part.objects[key][1] for key in seen & part.objects.keys()}
        seen.update(part.objects)
    code = [each for each in shared.values() if isinstance(each, type | FunctionType)]
    changing = {key for key, each in shared.items() if not (isinstance(each, _UNCHANGING) or _is_a_dtype(each))}
    return bool(changing and changing - Pickled.of(code).objects.keys())


def _is_a_dtype(value: object) -> bool:
    """NumPy's or PyTorch's, which all arrays of one type have in common."""
    return any(kind.__name__ == "dtype" for kind in type(value).__mro__)
