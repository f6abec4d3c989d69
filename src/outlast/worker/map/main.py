"""The worker of a `map`: rows in, rows out, shard after shard. The user's code runs in a process of its own."""

from __future__ import annotations

import json
import os
import reprlib
import resource
import signal
import sys
import time

from ...agent.signatures import CANNOT_START
from ...agent.staging import extract
from ...base import metrics
from ...base.background import Workers
from ...base.errors import OutlastError
from ...base.io.records import Json
from ...base.io.retry import DEFAULT_OUTAGE, patiently
from ...base.process.signals import SIGNALLED
from ...base.recording import record
from ...base.text import plural, printable, shorten
from ...formats.text.rows import MalformedError
from ...protocol.causes import Cause
from ...protocol.plan import InputSplit
from ...protocol.worker import REJECTS, Advanced, MapOrder, WorkerReply
from ..serving import AgentConnection
from .bisection import BadRow, Control, ShardFailedError, Sifter
from .encoding import Encoding, OutvotedError
from .failures import Failed
from .function import CodeChangedError, Function, LoadError
from .json_rows import decode, to_json
from .pipeline import Mapped, Pipeline
from .saved_rows import SavedRows, Stretch
from .shard_input import Batch, ShardInput
from .shard_output import ShardOutput, encoding_for

TELL_EVERY = 0.2
_OURS_TO_RECORD = ("rows", "model_load_seconds")
_LONGEST_ERROR = 200
_MOST_PRINTED = 20  # bad rows, in the log


class _ShardAttempt:
    """One attempt on a shard: it maps the rows that no earlier attempt has saved, and writes the output."""

    def __init__(
        self, order: MapOrder, line: AgentConnection, function: Function, outvoted: list[OutvotedError]
    ) -> None:
        self._order, self._line, self._function = order, line, function
        opening = Workers().start(lambda: _open_input(order, outvoted))  # while the function loads
        try:
            code_version = function.ready()
        except LoadError:
            opening.exception()  # it writes into this attempt's folder, so it must not outlast the attempt
            raise
        split, self._input, self._encoding = opening.result()
        self._output = ShardOutput(order.env["OUTLAST_OUTPUT"], self._encoding)
        self._version = repr((code_version, order.inputs, split["parts"]))
        self._saved = patiently(self._find_saved_rows, DEFAULT_OUTAGE)
        self._saved.on_save = self._output.write_early
        self._untold: Json = {}
        self._told_at, self._worked_until = 0.0, self._clock()

    def map(self, control: Control) -> WorkerReply:
        self._record_the_saved()
        # Each answer is told of, since looking for bad rows is no hang.
        pipeline = Pipeline(self._function, self._encoding, self._tell_if_due)
        sifter = Sifter(pipeline, control, self._order.body.max_rejects, self._keep)
        try:
            self._sift(sifter)
        except BaseException:
            self._output.discard()
            raise
        if not sifter.suspects:
            return self._finish(sifter.rejects)
        self._saved.save()
        self._output.discard()
        count, first = plural(len(sifter.suspects), "row"), _line_of(sifter.suspects[0].failure)
        rest = "the rest wait until those have been tried again" if sifter.has_stopped_early else "the rest are done"
        rest = rest if control.rows else "no row has worked that would show them to be at fault"
        suspects = [bad.place for bad in [*sifter.suspects, *sifter.rejects]]
        return WorkerReply(1, why=f"{count} failed, and {rest} ({first})", suspects=suspects)

    def _find_saved_rows(self) -> SavedRows:
        order, env = self._order, self._order.env
        folder, attempt = env["OUTLAST_TASK_DIR"], int(env["OUTLAST_ATTEMPT"])
        saved = SavedRows(folder, attempt, self._version, self._encoding, order.keeps_progress)
        try:
            for part in saved.parts():
                self._encoding.take_note(part)
        except ValueError as error:  # two attempts that overlapped have made a column of different types
            saved.discard()
            raise OutlastError(f"its saved rows do not belong together ({error})") from None
        return saved

    def _sift(self, sifter: Sifter) -> None:
        order, saved = self._order, self._saved
        try:
            sifter.sift(self._input.read(), order.body.batch, saved.has, set(order.suspects))
        except (CodeChangedError, OutvotedError):
            saved.discard()
            sifter.rejects, sifter.suspects = [], []
            raise
        except BaseException:
            saved.save()
            raise
        finally:
            self._tell()
            for bad in [*sifter.rejects, *sifter.suspects][:_MOST_PRINTED]:
                row = reprlib.repr(_as_given(bad.row))
                _print(f"outlast: row {bad.place + 1:,} fails by itself: {row}\n{_text_of(bad.failure)}")

    def _finish(self, rejects: list[BadRow]) -> WorkerReply:
        self._saved.wait()
        rows_in = sum(each.stop - each.start for each in self._saved.stretches)
        rows_out = sum(each.rows_out for each in self._saved.stretches)
        try:
            if self._order.keeps_rows and rows_in != rows_out:
                raise OutlastError(f"it made {plural(rows_out, 'row')} of {rows_in:,}, and `keeps_rows` is set")
            patiently(lambda: self._output.finish(self._saved), DEFAULT_OUTAGE)
        except OutlastError as error:
            self._saved.discard()  # or another attempt would only come to the same
            self._output.discard()
            return WorkerReply(1, cause=Cause.BAD_OUTPUT.value, why=str(error))
        if rejects:
            patiently(lambda: self._write_rejects(rejects), DEFAULT_OUTAGE)
        # `rows` is summed, and so far counts only those that worked.
        record(rows=len(rejects), rows_written=rows_out, rows_dropped_by_error=len(rejects))
        return WorkerReply(rejects=len(rejects))

    def _write_rejects(self, rejects: list[BadRow]) -> None:
        path = os.path.join(os.path.dirname(self._order.env["OUTLAST_OUTPUT"]), REJECTS)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            for place, row, failure in rejects:
                entry = {"task": self._order.env["OUTLAST_TASK"], "number": place + 1, "row": _as_given(row)}
                line = to_json(entry | {"error": failure.error, "traceback": failure.trace}, is_lenient=True)
                print(line, file=file)

    def _record_the_saved(self) -> None:
        """So that the attempt which succeeds has the figures of the whole shard."""
        if stretches := self._saved.stretches:
            total: Json = {}
            for stretch in stretches:
                metrics.fold(total, stretch.metrics)
            record(
                **total, rows_resumed=total["rows"], seconds_resumed=round(sum(each.seconds for each in stretches), 4)
            )

    def _keep(self, batch: Batch, mapped: Mapped) -> None:
        recorded: Json = {"rows": len(batch.rows)}
        for entry in metrics.parse_lines(mapped.metrics.splitlines()) if mapped.metrics else ():
            metrics.fold(recorded, {key: value for key, value in entry.items() if key not in _OURS_TO_RECORD})
        metrics.fold(self._untold, recorded)
        since, self._worked_until = self._worked_until, self._clock()
        stop, seconds = batch.start + len(batch.rows), self._worked_until - since
        part = mapped.part
        self._saved.add(Stretch(batch.start, stop, part.rows, seconds, recorded, [part.data]), part.size)
        self._tell_if_due()

    def _tell_if_due(self) -> None:
        if time.monotonic() - self._told_at > TELL_EVERY:
            self._tell()

    def _tell(self) -> None:
        if self._untold:
            record(**self._untold)
        self._line.report(self._order.marker, Advanced())
        self._untold, self._told_at = {}, time.monotonic()

    def _clock(self) -> float:
        """It stands still while the function loads."""
        return time.monotonic() - self._function.load_seconds


class Mapper:
    """Keeps the function loaded from one shard to the next."""

    def __init__(self, line: AgentConnection, first: MapOrder) -> None:
        self._line, self._control = line, Control()
        self.function = Function(first, lambda read: line.tell(first.marker, read))
        self._inputs_digest, self._cpu_before = "", 0.0

    def serve(self, order: MapOrder) -> WorkerReply:
        self.function.set_variables(order.env)
        if order.inputs != self._inputs_digest:  # the function may have read them as it loaded
            self._inputs_digest = order.inputs
            self.function.stop()
        try:
            reply = self._map(order)
        except LoadError as error:
            reply = _failure(f"{order.body.call} could not be loaded by {sys.executable}", error.failure)
        except ShardFailedError as error:
            reply = _failure(error.why, error.failure)
        except extract.FAULTS as error:
            where = f"line {error.line} of its shard: " if isinstance(error, MalformedError) else ""
            _print(f"{CANNOT_START}: {where}{error}")
            reply = WorkerReply(1, why=printable(f"{where}{error}"))
        if reply.code and not reply.suspects and reply.cause != Cause.TRANSIENT:
            self.function.stop()  # so that the next attempt has whatever has been fixed
        own = resource.getrusage(resource.RUSAGE_SELF)
        before, self._cpu_before = self._cpu_before, own.ru_utime + own.ru_stime + self.function.cpu
        return reply._replace(cpu=round(self._cpu_before - before, 4))

    def _map(self, order: MapOrder) -> WorkerReply:
        outvoted, loaded_for = list[OutvotedError](), self.function.load_seconds
        while True:
            try:
                return _ShardAttempt(order, self._line, self.function, outvoted).map(self._control)
            except CodeChangedError:
                _print("outlast: the code has changed, so this shard starts afresh")
                outvoted = []
            except OutvotedError as error:
                _print(f'outlast: "{error.column}" is {error.kind} in most rows, so this shard starts afresh')
                outvoted.append(error)
            open(order.env["OUTLAST_METRICS"], "w").close()
            record(model_load_seconds=round(self.function.load_seconds - loaded_for, 4))


def _open_input(order: MapOrder, outvoted: list[OutvotedError]) -> tuple[InputSplit, ShardInput, Encoding]:
    path = order.env["OUTLAST_INPUT"]
    with open(path + ".json") as file:
        wanted = json.load(file)
    split: InputSplit = wanted["piece"]
    if not os.path.exists(path):
        extract.fetch(split, path, wanted["cache"], wanted["parcel"])
    source = ShardInput(split, path)
    return split, source, encoding_for(order.env["OUTLAST_OUTPUT"], split, source, outvoted)


def _failure(why: str, failure: Failed) -> WorkerReply:
    _print(f"outlast: {why}:\n{_text_of(failure)}")
    cause = Cause.TRANSIENT if failure.is_of_the_site else Cause.ERROR
    return WorkerReply(failure.code, cause=cause.value, why=f"{why} ({_line_of(failure)})")


def _as_given(row: object) -> object:
    try:
        return decode([row])[0]
    except (ValueError, RecursionError):  # in the output of the stage above
        return repr(row)


def _text_of(failure: Failed) -> str:
    return failure.trace.rstrip() or failure.error


def _line_of(failure: Failed) -> str:
    return printable(shorten(failure.error, _LONGEST_ERROR))


def _print(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _leave(number: int, _frame: object) -> None:
    """By an exception, so that what has been made is saved."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(SIGNALLED + number)


def main() -> None:
    line, mapper = AgentConnection(), None
    signal.signal(signal.SIGTERM, _leave)
    for order in map(MapOrder._make, line.orders()):
        mapper = mapper or Mapper(line, order)
        line.report(order.marker, mapper.serve(order))
    if mapper:
        mapper.function.stop()
