"""One attempt on a shard: the rows that are still to be mapped, what has been made of the others, and its output."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...agent.staging import extract
from ...base import metrics
from ...base.errors import OutlastError
from ...base.io.records import Json
from ...base.io.retry import DEFAULT_OUTAGE, patiently
from ...base.recording import record_in
from ...base.text import plural
from ...protocol.causes import Cause
from ...protocol.plan import InputSplit
from ...protocol.worker import REJECTS, Advanced, MapOrder, WorkerReply
from ..serving import AgentConnection
from . import returned_rows
from .bad_rows import MOST_WITHOUT_A_CONTROL, BadRow, BadRows, Control, ShardFailedError
from .encoding import Encoding, OutvotedError, Part
from .failures import Failed
from .function import CodeChangedError
from .host.exchange import Returned
from .json_rows import decode, to_json
from .replies import line_of, log, text_of
from .saved_rows import Origin, SavedRows, Stretch
from .shard_input import Batch, ShardInput, for_the_function
from .shard_output import ShardOutput, encoding_for

TELL_EVERY = 0.2
_OURS_TO_RECORD = ("rows", "model_load_seconds")
_MOST_PRINTED = 20  # bad rows, in the log


class Opened(NamedTuple):
    """A shard's input, and how to write what is made of it."""

    split: InputSplit
    source: ShardInput
    encoding: Encoding


def open_input(order: MapOrder, outvoted: list[OutvotedError]) -> Opened:
    path = order.env["OUTLAST_INPUT"]
    with open(path + ".json") as file:
        wanted = json.load(file)
    split: InputSplit = wanted["piece"]
    if not os.path.exists(path):
        extract.fetch(split, path, wanted["cache"], wanted["parcel"])
    source = ShardInput(split, path)
    return Opened(split, source, encoding_for(order.env["OUTLAST_OUTPUT"], split, source, outvoted))


class Shard:
    """Within `mapping`, have it `take` what is made of each of its `batches`. Then `finish` it.

    `clock` stands still while the function loads.
    """

    def __init__(
        self,
        order: MapOrder,
        line: AgentConnection,
        opened: Opened,
        code_version: str,
        control: Control,
        clock: Callable[[], float],
    ) -> None:
        self.order, self._line, self._clock = order, line, clock
        split, self._input, self._encoding = opened
        self.control, self.bad_rows = control, BadRows(control, order.body.max_rejects, order.suspects)
        self.size = split.get("rows")  # if that is known
        self._output = ShardOutput(order.env["OUTLAST_OUTPUT"], self._encoding)
        self._origin = Origin(repr((code_version, order.inputs)), repr(split["parts"]))
        self.saved = patiently(self._find_saved_rows, DEFAULT_OUTAGE)
        self.saved.on_save = self._output.write_early
        self.under_way: set[int] = set()  # the first row of each batch that is in a window
        self._untold: Json = {}
        self._told_at, self._worked_until = 0.0, clock()

    @contextlib.contextmanager
    def mapping(self) -> Iterator[None]:
        """However that ends, what has been made is saved."""
        saved, bad_rows = self.saved, self.bad_rows
        if saved.rows_in:  # so that the attempt which succeeds has the figures of the whole shard
            self._record({**saved.metrics, "rows_resumed": saved.rows_in, "seconds_resumed": round(saved.seconds, 4)})
        try:
            yield
            bad_rows.check_at_the_end()
            if self.order.body.chat and len(bad_rows.rejects) > MOST_WITHOUT_A_CONTROL and not self.control.rows:
                raise ShardFailedError(
                    "no row has worked, so the rows may not be at fault", bad_rows.rejects[0].failure
                )
        except (CodeChangedError, OutvotedError):
            saved.discard()
            self._output.discard()
            bad_rows.rejects, bad_rows.suspects = [], []
            raise
        except BaseException:
            saved.save()
            self._output.discard()
            raise
        finally:
            self._record(self._untold)
            for bad in [*bad_rows.rejects, *bad_rows.suspects][:_MOST_PRINTED]:
                whose = f" of {self.order.env['OUTLAST_TASK']}" * self.order.body.has_a_window
                row = reprlib.repr(_as_given(bad.row))
                log(f"outlast: row {bad.place + 1:,}{whose} fails by itself: {row}\n{text_of(bad.failure)}")

    def batches(self) -> Iterator[Batch]:
        """Without the rows that are saved, the first of which can serve as the control. A suspect is alone."""
        start, taken, alone, size = 0, list[Any](), self.bad_rows.suspected, self.order.body.batch
        for place, row in enumerate(self._input.read()):
            is_left_out = self.saved.has(place)
            if is_left_out and not self.control.rows:
                self.control.rows = for_the_function([row])
            if not (is_left_out or place in alone):
                taken.append(row)
                if len(taken) < size:
                    continue
            if taken:
                yield Batch(start, taken)
            if place in alone and not is_left_out:
                yield Batch(place, [row])
            start, taken = place + 1, []
        if taken:
            yield Batch(start, taken)

    def take(self, batch: Batch, answer: Returned) -> Failed | None:
        """Fails if the output cannot hold those rows. Raises ShardFailedError or OutvotedError."""
        try:
            runs = _without_rejects(batch, returned_rows.load(answer.rows), [place for place, _ in answer.rejects])
            parts = [(given, self._encoding.encode(rows, given)) for given, rows in runs]
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            return Failed(f"{type(error).__name__}: {error}")
        for place, (given, part) in enumerate(parts):
            self.control.rows = for_the_function(given.rows[:1])
            self._keep(given, part, b"" if place else answer.metrics)
        for place, why in answer.rejects:
            row = for_the_function(batch.rows)[place]
            self.bad_rows.reject(BadRow(batch.start + place, row, Failed(why.partition("\n")[0] or "Reject", why)))
        return None

    def note_an_answer(self) -> None:
        """Each is told of, since looking for bad rows is no hang."""
        if time.monotonic() - self._told_at > TELL_EVERY:
            self.tell()

    def tell(self) -> None:
        self._record(self._untold)
        self._line.report(self.order.marker, Advanced(self.order.attempt))
        self._untold, self._told_at = {}, time.monotonic()

    def finish(self) -> WorkerReply:
        bad_rows = self.bad_rows
        if not bad_rows.suspects:
            return self._write_output(sorted(bad_rows.rejects, key=lambda bad: bad.place))
        self.saved.save()
        self._output.discard()
        count, first = plural(len(bad_rows.suspects), "row"), line_of(bad_rows.suspects[0].failure)
        rest = "the rest wait until those have been tried again" if bad_rows.has_stopped_early else "the rest are done"
        rest = rest if self.control.rows else "no other row has worked, so the rows may not be at fault"
        suspects = [bad.place for bad in [*bad_rows.suspects, *bad_rows.rejects]]
        return WorkerReply(1, why=f"{count} failed, and {rest} ({first})", suspects=suspects)

    def _find_saved_rows(self) -> SavedRows:
        order, env = self.order, self.order.env
        folder, attempt = env["OUTLAST_TASK_DIR"], int(env["OUTLAST_ATTEMPT"])
        saved = SavedRows(folder, attempt, self._origin, self._encoding, order.keeps_progress, order.body.has_a_window)
        try:
            for part in saved.parts():
                self._encoding.take_note(part)
        except ValueError as error:  # two attempts that overlapped have made a column of different types
            saved.discard()
            raise OutlastError(f"its saved rows do not belong together ({error})") from None
        return saved

    def _keep(self, batch: Batch, part: Part, lines: bytes) -> None:
        recorded: Json = {"rows": len(batch.rows)}
        for entry in metrics.parse_lines(lines.splitlines()) if lines else ():
            metrics.fold(recorded, {key: value for key, value in entry.items() if key not in _OURS_TO_RECORD})
        metrics.fold(self._untold, recorded)
        since, self._worked_until = self._worked_until, self._clock()
        stop, seconds = batch.start + len(batch.rows), self._worked_until - since
        self.saved.add(Stretch(batch.start, stop, part.rows, seconds, recorded, [part.data]), part.size)

    def _write_output(self, rejects: list[BadRow]) -> WorkerReply:
        saved = self.saved
        if rejects:  # for `retry --rejects`
            saved.save()
        saved.close()
        try:
            if self.order.keeps_rows and saved.rows_in != saved.rows_out:
                raise OutlastError(
                    f"it made {plural(saved.rows_out, 'row')} of {saved.rows_in:,}, and `keeps_rows` is set"
                )
            patiently(lambda: self._output.finish(saved), DEFAULT_OUTAGE)
        except OutlastError as error:
            saved.discard()  # or another attempt would only come to the same
            self._output.discard()
            return WorkerReply(1, cause=Cause.BAD_OUTPUT.value, why=str(error))
        if rejects:
            patiently(lambda: self._write_rejects(rejects), DEFAULT_OUTAGE)
        # `rows` is summed, and so far counts only those that worked.
        self._record({"rows": len(rejects), "rows_written": saved.rows_out, "rows_dropped_by_error": len(rejects)})
        return WorkerReply(rejects=len(rejects))

    def _write_rejects(self, rejects: list[BadRow]) -> None:
        path = os.path.join(os.path.dirname(self.order.env["OUTLAST_OUTPUT"]), REJECTS)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            for place, row, failure in rejects:
                entry = {"task": self.order.env["OUTLAST_TASK"], "number": place + 1, "row": _as_given(row)}
                line = to_json(entry | {"error": failure.error, "traceback": failure.trace}, is_lenient=True)
                print(line, file=file)

    def _record(self, values: Json) -> None:
        if values:
            record_in(self.order.env["OUTLAST_METRICS"], values)


def _without_rejects(batch: Batch, rows: list[Any], rejected: list[int]) -> list[tuple[Batch, list[Any]]]:
    """The runs of rows between them, each as it was given and as it came back."""
    if not rejected:
        return [(batch, rows)]
    spans = zip([0, *(place + 1 for place in rejected)], [*rejected, len(rows)])
    return [
        (Batch(batch.start + start, batch.rows[start:stop]), rows[start:stop]) for start, stop in spans if start < stop
    ]


def _as_given(row: object) -> object:
    try:
        return decode([row])[0]
    except (ValueError, RecursionError):  # in the output of the stage above
        return repr(row)
