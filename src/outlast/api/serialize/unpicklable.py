"""Finding the part of a call that cannot be pickled, so as to name it."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType

from .digests import closed_over, globals_read_by

_DEEPEST, _MOST_PARTS = 12, 1000
_GLOBAL = "'s global "
_REMEDY = "Make it inside the function or in an `initializer`, or import it inside the function."

Part = tuple[str, object]  # with the name by which the user knows it


def trail_in(parts: list[Part], pickled: Callable[[object], object]) -> list[Part]:
    """From the first of these parts that `pickled` fails on, to the innermost part of it that it fails on."""

    def fails(value: object) -> bool:
        try:
            pickled(value)
        except Exception:
            return True
        return False

    trail: list[Part] = []
    while len(trail) < _DEEPEST:
        new = (part for part in parts if not any(part[1] is each for _, each in trail))
        if (found := next((part for part in new if fails(part[1])), None)) is None:
            break
        trail.append(found)
        parts = list(islice(_parts_of(*found), _MOST_PARTS))
    return trail


def imported_in(trail: list[Part]) -> list[object]:
    """The objects on it that a function's globals name. Any of them may have come from an import."""
    named = (value for name, value in trail if _GLOBAL in name and name.rpartition(_GLOBAL)[2].isidentifier())
    return [value for value in named if not isinstance(value, FunctionType | type)]


def explained(error: Exception, trail: list[Part]) -> Exception:
    """Of the same kind, as far as that takes a message."""
    kind = type(error) if type(error) in (TypeError, AttributeError, RuntimeError) else pickle.PicklingError
    return kind(f"The call cannot be sent, because of {trail[-1][0]}: {error}. {_REMEDY}")


def _parts_of(name: str, value: object) -> Iterator[Part]:
    if isinstance(value, FunctionType):
        own, names = value.__qualname__, value.__code__.co_freevars
        yield from ((f"{own}{_GLOBAL}{key}", value.__globals__.get(key)) for key in globals_read_by(value.__code__))
        yield from ((f"{own}'s variable {key}", each) for key, each in zip(names, closed_over(value), strict=True))
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from ((f"a default value of {own}", each) for each in defaults)
    elif isinstance(value, MethodType):
        yield from ((f"{value.__qualname__}'s self", value.__self__), (name, value.__func__))
    elif isinstance(value, Mapping):
        yield from ((f"{name}[{key!r}]", each) for key, each in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{name}[{place}]", each) for place, each in enumerate(value))
    else:
        with contextlib.suppress(TypeError):  # it has no attributes of its own
            yield from ((f"{name}.{key}", each) for key, each in vars(value).items() if not key.startswith("__"))
        yield type(value).__qualname__, type(value)
