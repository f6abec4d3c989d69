"""How a call travels: as bytes in one file that all calls share, with its large parts in files of their own."""

from __future__ import annotations

import binascii
import contextlib
import enum
import functools
import hashlib
import io
import itertools
import operator
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...base.io import records
from ...base.io.retry import patiently
from ...protocol.worker import MOST_INLINE_BYTES
from .digests import closed_over, globals_read_by, goes_by_name, is_sent_by_value
from .pickling import Sender

SMALL_BYTES = 1 << 11  # arguments of no more are not looked at one by one
WORTH_A_FILE = 1 << 16  # bytes of one part, over all of the calls that have had it
MOST_COUNTED = 10_000
_ATOMS = frozenset([int, float, str, bool, type(None)])
_RAISED = b"!"  # with which no pickle begins

Part = bytes | str  # a pickle, or the name of the file that holds it
_UNCHANGING = (int, float, str, bytes, bool, type(None))
_IMMUTABLE = (str, bytes, tuple, frozenset, enum.Enum, CodeType, BuiltinFunctionType, ModuleType)


class Packed(NamedTuple):
    """One call."""

    surroundings: Part  # a `ProgramSettings`
    initializer: Part | None
    function: Part | None  # None where it shares an object with its arguments, and so comes first among them
    arguments: Part
    large: list[Part]  # the arguments that are pickled apart, since other calls may have them too


class CallArguments(NamedTuple):
    """Those of one call. A chunk of a `map` calls its function several times, and returns a list."""

    positional: list[tuple[Any, ...]]
    named: dict[str, Any]
    is_a_chunk: bool


class Raised(NamedTuple):
    """The result of a call that has failed."""

    exception: bytes  # empty if it cannot be pickled
    text: str
    in_initializer: bool

    @classmethod
    def found_in(cls, result: str) -> Raised | None:
        """None if that is a value, whose process failed afterwards."""
        data = binascii.a2b_base64(result)
        return pickle.loads(data[len(_RAISED) :]) if data.startswith(_RAISED) else None

    def to_bytes(self) -> bytes:
        return _RAISED + pickle.dumps(self)


class ProgramSettings(NamedTuple):
    """What a worker takes over from the program."""

    path: list[str]
    argv: list[str]
    script: str | None
    package: str | None
    prepare: Callable[[], None] | None  # for a worker to call before it loads anything else


class _NotSmallError(Exception):
    """Ends a pickling early."""


class _SmallFile(io.BytesIO):
    """Takes no more than `SMALL_BYTES`."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > SMALL_BYTES:
            raise _NotSmallError
        return super().write(data)


class _SenderAround(Sender):
    """Leaves out some objects, and gives their places in a list."""

    def __init__(self, file: io.BytesIO, places: dict[int, int]) -> None:
        super().__init__(file)
        self._places = places

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(id(value))


def pickled(value: object) -> bytes:
    Sender(buffer := io.BytesIO()).send(value)
    return buffer.getvalue()


def unwrapped(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The arguments of a `partial` are arguments like any other."""
    while type(function) is functools.partial:
        function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
    return function, args, kwargs


class Packer:
    """Each call is pickled as it is when submitted. A part is known by its content, so a changed one is sent anew."""

    def __init__(self, stem: str, outage: float) -> None:
        self._outage = outage
        self._stem = stem  # of the paths of its files
        self.prepare: Callable[[], None] | None = None  # as in `ProgramSettings`, if it imports the script
        self._inlined = Counter[bytes]()
        self._files: dict[bytes, str] = {}
        self._path_and_argv: tuple[list[str], list[str]] | None = None  # that `_surroundings` was made from
        self._surroundings: Part = b""
        self._function: tuple[FunctionState, Part] = FunctionState(self), b""  # the latest; at first it matches none

    def part(self, data: bytes) -> Part:
        """The bytes themselves; or a file's name, if they are large or have been sent often."""
        digest = hashlib.sha256(data).digest()[:16]
        if len(self._inlined) > MOST_COUNTED:
            self._inlined.clear()
        self._inlined[digest] += len(data)
        is_inlined = len(data) < MOST_INLINE_BYTES and self._inlined[digest] < WORTH_A_FILE
        return data if is_inlined else self.file(data, digest)

    def pack(self, initializer: Part | None, function: object, arguments: CallArguments) -> tuple[bytes, list[str]]:
        """The call's bytes, and the files that it needs."""
        state, (before, known) = FunctionState(function), self._function
        own = [] if state.matches(before) else [Pickled.of(function)]
        rest, *large = self._split(arguments)
        if (large or (own and rest.objects)) and share_something([*own, rest, *large]):
            call = Packed(self._pack_surroundings(), initializer, None, self.part(pickled((function, *arguments))), [])
        else:
            part = own[0].data if own else known
            self._function = state, self.part(part) if isinstance(part, bytes) else part
            parts = [self.part(each.data) for each in large]
            call = Packed(self._pack_surroundings(), initializer, self._function[1], rest.data, parts)
        files = [part for part in (*call[:-1], *call.large) if isinstance(part, str)]
        data = pickle.dumps(tuple(call))
        if len(data) >= MOST_INLINE_BYTES:
            files.append(name := self.file(data))
            data = pickle.dumps(name)
        return data, files

    def _split(self, arguments: CallArguments) -> list[Pickled]:
        """The arguments without the large ones, and then each of those."""
        each = list(itertools.chain(*arguments.positional, arguments.named.values()))
        if _ATOMS.issuperset(map(type, each)) and len(data := pickle.dumps(tuple(arguments))) <= SMALL_BYTES:
            return [Pickled(data, {})]
        with contextlib.suppress(_NotSmallError):
            return [Pickled.by(Sender(small := _SmallFile()), small, tuple(arguments))]
        places: dict[int, int] = {}
        large: list[Pickled] = []
        for value in {id(value): value for value in each if type(value) not in (int, float)}.values():
            if len((part := Pickled.of(value)).data) > SMALL_BYTES:
                places[id(value)] = len(large)
                large.append(part)
        return [Pickled.by(_SenderAround(rest := io.BytesIO(), places), rest, tuple(arguments)), *large]

    def _pack_surroundings(self) -> Part:
        if self._path_and_argv != (sys.path, sys.argv):
            self._path_and_argv = list(sys.path), list(sys.argv)
            script, package = (getattr(sys.modules["__main__"], name, None) for name in ("__file__", "__package__"))
            own = ProgramSettings(
                list(map(os.path.abspath, sys.path)),
                sys.argv,
                script and os.path.abspath(script),
                package,
                self.prepare,
            )
            self._surroundings = pickle.dumps(tuple(own))
        if isinstance(part := self._surroundings, bytes):
            self._surroundings = part = self.part(part)
        return part

    def file(self, data: bytes, digest: bytes = b"") -> str:
        """Write these bytes to a file of their own, once, and return its name."""
        digest = digest or hashlib.sha256(data).digest()[:16]
        if digest not in self._files:
            path = f"{self._stem}-{digest.hex()}"
            patiently(lambda: records.replace_file(path, data, 0o600), self._outage)
            self._files[digest] = os.path.basename(path)
        return self._files[digest]


class FunctionState:
    """Tells that a function would pickle as it did before, at a tenth of the cost of pickling it.

    It holds every object that the pickle is made of, and matches nothing if one of them can change in place.
    """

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
    changing = {key for key, each in shared.items() if not (isinstance(each, _IMMUTABLE) or _is_a_dtype(each))}
    return bool(changing and changing - Pickled.of(code).objects.keys())


def _is_a_dtype(value: object) -> bool:
    """NumPy's or PyTorch's, which all arrays of one type have in common."""
    return any(kind.__name__ == "dtype" for kind in type(value).__mro__)
