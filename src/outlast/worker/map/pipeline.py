"""Keeps a `map`'s function busy: it has the next batch at hand, and starts on it while the last is encoded."""

from __future__ import annotations

from typing import Any

from .failures import Failed
from .function import Function
from .host.exchange import Returned
from .shard import Shard
from .shard_input import Batch, pickled


class Pipeline:
    """For one attempt on a shard. Its methods raise LoadError or CodeChangedError."""

    def __init__(self, function: Function, shard: Shard) -> None:
        self._function, self._shard = function, shard
        self._ahead: Batch | None = None  # it has been sent before it was asked for
        self._its_answer: Returned | Failed | None = None  # if another call has had to wait for that

    def map(self, batch: Batch, following: Batch | None = None) -> Failed | None:
        """None once the shard has taken what it has made. `following` is what will be asked for next, if so."""
        if batch is not self._ahead:
            self._send(pickled(batch.rows))
        is_next = self._ahead is None or self._ahead is batch  # or it has been sent already
        prepared = pickled(following.rows) if following and is_next else None
        is_queued = prepared and self._its_answer is None and self._function.queue(prepared)
        answer = self._answer_to(batch)
        if isinstance(answer, Returned) and prepared:
            if not is_queued:
                self._function.send(prepared)
            self._ahead = following
        self._shard.note_an_answer()
        return self._shard.take(batch, answer) if isinstance(answer, Returned) else answer

    def check(self, rows: list[Any]) -> Failed | None:
        """Call the function, and write nothing."""
        self._send(pickled(rows))
        answer = self._function.receive()
        self._shard.note_an_answer()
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
