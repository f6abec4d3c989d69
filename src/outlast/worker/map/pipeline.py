"""Keeps a `map`'s function busy: it has the next batch at hand, and starts on it while the last is encoded."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from . import returned_rows
from .encoding import Encoding, Part
from .failures import Failed
from .function import Function
from .function_host import Returned
from .shard_input import Batch, for_the_function


class Mapped(NamedTuple):
    """What a batch has made."""

    part: Part
    metrics: bytes  # the lines that were recorded meanwhile


class Pipeline:
    """For one attempt on a shard. Its methods raise LoadError or CodeChangedError."""

    def __init__(self, function: Function, encoding: Encoding, on_answer: Callable[[], None]) -> None:
        self._function, self._encoding, self._on_answer = function, encoding, on_answer
        self._ahead: Batch | None = None  # it has been sent before it was asked for
        self._its_answer: Returned | Failed | None = None  # if another call has had to wait for that

    def map(self, batch: Batch, following: Batch | None = None) -> Mapped | Failed:
        """`following` is the batch that will be asked for next, if this one works."""
        if batch is not self._ahead:
            self._send(_pickled(batch.rows))
        is_next = self._ahead is None or self._ahead is batch  # or it has been sent already
        prepared = _pickled(following.rows) if following and is_next else None
        is_queued = prepared and self._its_answer is None and self._function.queue(prepared)
        answer = self._answer_to(batch)
        if isinstance(answer, Returned) and prepared:
            if not is_queued:
                self._function.send(prepared)
            self._ahead = following
        self._on_answer()
        return self._encoded(answer, batch) if isinstance(answer, Returned) else answer

    def check(self, rows: list[Any]) -> Failed | None:
        """Call the function, and write nothing."""
        self._send(_pickled(rows))
        answer = self._function.receive()
        self._on_answer()
        return answer if isinstance(answer, Failed) else None

    def restart(self) -> None:
        """The next call loads the function anew."""
        self._wait_for_the_one_ahead()
        self._function.stop()

    def _send(self, rows: bytes) -> None:
        self._wait_for_the_one_ahead()
        self._function.send(rows)

    def _wait_for_the_one_ahead(self) -> None:
        if self._ahead and self._its_answer is None:
            self._its_answer = self._function.receive()

    def _answer_to(self, batch: Batch) -> Returned | Failed:
        if batch is not self._ahead:
            return self._function.receive()
        answer, self._ahead, self._its_answer = self._its_answer, None, None
        return answer or self._function.receive()

    def _encoded(self, answer: Returned, batch: Batch) -> Mapped | Failed:
        try:
            return Mapped(self._encoding.encode(returned_rows.load(answer.rows), batch), answer.metrics)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            return Failed(f"{type(error).__name__}: {error}")


def _pickled(rows: list[Any]) -> bytes:
    return pickle.dumps(for_the_function(rows), pickle.HIGHEST_PROTOCOL)
