"""`struct` is a `dataclass` that is cheap to define.

`dataclass` compiles up to six methods for each class. The protocol has well over a hundred classes, and three processes
import it before a run's first task starts. So only `__init__` is compiled here, when it is first called, and only mypy
keeps a `frozen` one from being changed.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

__all__ = ["struct"]


def _equal(self: object, other: object) -> bool:
    return type(self) is type(other) and vars(self) == vars(other)


def _hash(self: object) -> int:
    return hash(tuple(vars(self).values()))


def _describe(self: object) -> str:
    return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _defer_init(cls: Any) -> None:
    def first_init(self: object, /, *args: object, **kwargs: object) -> None:
        # A subclass that adds no field is given the very `__init__` that this class needs.
        successor: Any = dataclass(eq=False, repr=False)(type(cls.__name__, (cls,), {"__doc__": cls.__doc__}))
        cls.__init__ = successor.__init__
        cls.__init__(self, *args, **kwargs)

    cls.__init__ = first_init


if TYPE_CHECKING:
    from dataclasses import dataclass as struct
else:

    def struct(cls: type | None = None, *, frozen: bool = False) -> object:
        if cls is None:
            return functools.partial(struct, frozen=frozen)
        cls.__eq__, cls.__repr__ = _equal, _describe
        cls.__hash__ = _hash if frozen else None
        _defer_init(cls)
        return dataclass(cls, init=False, eq=False, repr=False)
