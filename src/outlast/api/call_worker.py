"""The worker that makes an `Executor`'s calls."""

from __future__ import annotations

import binascii
import functools
import io
import os
import pickle
import resource
import sys
import time
import traceback
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base.io.records import make_folders, replace_file
from ..base.io.retry import DEFAULT_OUTAGE, VISIBLE_WITHIN, patiently
from ..protocol.worker import MOST_INLINE_BYTES, REUSE, CallOrder, WorkerReply
from ..worker.serving import AgentConnection, breaks_the_gpu_context, flush_output, print_lines_at_once
from .serialize.packing import Packed, Part, ProgramSettings, Raised
from .serialize.pickling import SCRIPT, dump_result

if TYPE_CHECKING:
    from ..provenance.reads import ReadLog

POLL_EVERY = 0.1
MOST_BYTES_KEPT = 1 << 22  # of a part. The kernel caches larger ones, at no cost to `mem`
MOST_PARTS_KEPT = 8
_MOST_TEXT = MOST_INLINE_BYTES // 2


class _Loaded(NamedTuple):
    """The latest function."""

    part: Part
    function: Any
    changes: int  # of the script's globals, by then


class _Unpickler(pickle.Unpickler):
    """Puts a call's large arguments in their places."""

    large: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.large[place]


class Caller:
    """Every call gets fresh copies of its arguments, and of what its function has closed over."""

    def __init__(self, line: AgentConnection) -> None:
        self._line = line
        self._reads: ReadLog | None = None
        self._parts: dict[str, bytes] = {}
        self._surroundings: Part | None = None
        self._loaded: _Loaded | None = None
        self._folder = ""
        self._is_initialized = self._is_initializing = False
        self._cpu_before = 0.0

    def serve(self, order: CallOrder) -> WorkerReply:
        os.environ.update(order.env)
        if order.watched:
            from ..provenance.reads import ReadLog

            self._reads = ReadLog(order.watched, functools.partial(self._line.tell, order.marker))
            self._reads.start()
        self._folder, code, must_retire = order.shared, 0, False
        try:
            result = dump_result(self._call(pickle.loads(binascii.a2b_base64(order.call))))
            if has_output := len(result) > MOST_INLINE_BYTES:
                patiently(lambda: _write(order.output, result), DEFAULT_OUTAGE)
        except BaseException as error:
            raised = self._describe(error)
            result, code, has_output = raised.to_bytes(), 1, False
            must_retire = raised.in_initializer or breaks_the_gpu_context(raised.text)
        own, others = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._cpu_before = self._cpu_before, own.ru_utime + own.ru_stime + others.ru_utime + others.ru_stime
        text = "" if has_output else binascii.b2a_base64(result, newline=False).decode()
        return WorkerReply(
            code, text, has_output, round(self._cpu_before - before, 4), own.ru_maxrss >> 10, must_retire
        )

    def _call(self, packed: Any) -> Any:
        call = Packed._make(pickle.loads(self._read(packed)) if isinstance(packed, str) else packed)
        if call.surroundings != self._surroundings:
            _take_over(program := ProgramSettings._make(pickle.loads(self._read(call.surroundings))))
            self._surroundings = call.surroundings
            if self._reads and program.script:
                self._reads.take_script(program.script)
        if call.initializer and not self._is_initialized:
            self._initialize(call.initializer)
        # A function that shares an object with its arguments was pickled with them, and comes first there.
        first = [self._function(call.function)] if call.function else []
        large = [self._load(part) for part in call.large]
        function, positional, named, is_a_chunk = first + list(self._load(call.arguments, large))
        if is_a_chunk:
            return [function(*args, **named) for args in positional]
        return function(*positional[0], **named)

    def _initialize(self, part: Part) -> None:
        from ..base.recording import record

        self._is_initializing, began = True, time.monotonic()
        initializer, args = self._load(part)
        initializer(*args)
        self._is_initializing, self._is_initialized = False, True
        record(model_load_seconds=round(time.monotonic() - began, 4))

    def _function(self, part: Part) -> Any:
        last = self._loaded
        is_as_before = last is not None and last.part == part and last.changes == SCRIPT.changes
        if last and is_as_before and type(last.function) is FunctionType and not last.function.__closure__:
            return last.function
        function = self._load(part, is_as_before=is_as_before)
        self._loaded = _Loaded(part, function, SCRIPT.changes)
        return function

    def _load(self, part: Part, large: list[Any] | None = None, is_as_before: bool = False) -> Any:
        unpickler = _Unpickler(file := io.BytesIO(self._read(part)))
        unpickler.large = large or []
        return SCRIPT.load(unpickler, file, is_as_before)

    def _read(self, part: Part) -> bytes:
        if isinstance(part, bytes):
            return part
        if part in self._parts:
            return self._parts[part]
        data = patiently(lambda: _read_when_visible(os.path.join(self._folder, part)), DEFAULT_OUTAGE)
        if len(data) < MOST_BYTES_KEPT:
            self._parts = dict([*self._parts.items(), (part, data)][-MOST_PARTS_KEPT:])
        return data

    def _describe(self, error: BaseException) -> Raised:
        text = traceback.format_exc()
        flush_output()
        os.write(2, text.encode(errors="backslashreplace"))
        try:
            exception = dump_result(error)
        except Exception:
            exception = b""
        return Raised(exception, text[-_MOST_TEXT:], self._is_initializing)


def _write(path: str, data: bytes) -> None:
    make_folders(os.path.dirname(path))
    replace_file(path, data)


def _read_when_visible(path: str) -> bytes:
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(POLL_EVERY)
    with open(path, "rb") as file:
        return file.read()


def _take_over(surroundings: ProgramSettings) -> None:
    """So that imports, and code that reads `sys.argv`, work here as they do in the program."""
    sys.path[:] = dict.fromkeys([*surroundings.path, *sys.path])
    sys.argv[:] = surroundings.argv
    sys.modules["__main__"].__package__ = surroundings.package
    if surroundings.script:  # which `multiprocessing` imports, where it does not fork
        sys.modules["__main__"].__file__ = surroundings.script
    if surroundings.prepare:
        surroundings.prepare()


def main() -> None:
    caller = Caller(line := AgentConnection())
    print_lines_at_once()
    SCRIPT.follows_changes = sys.argv[1] == REUSE
    sys.modules["__main__"] = ModuleType("__main__")  # for the script's names alone
    for order in map(CallOrder._make, line.orders()):
        line.report(order.marker, caller.serve(order))
