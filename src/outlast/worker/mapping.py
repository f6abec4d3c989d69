"""The worker of a `map`: rows in, rows out, shard after shard. The user's code runs in a process of its own."""

from __future__ import annotations

import json
import os
import reprlib
import resource
import signal
import sys
import time

from ..agent import extract
from ..agent.signatures import CANNOT_START
from ..base import metrics
from ..base.errors import OutlastError
from ..base.patience import DEFAULT_OUTAGE, patiently
from ..base.recording import plain, record
from ..base.records import Json
from ..base.signals import SIGNALLED
from ..base.text import plural, printable, shorten
from ..formats.rows import MalformedError
from ..protocol.causes import Cause
from ..protocol.worker import REJECTS, Advanced, MapOrder, WorkerReply
from .encoding import decode
from .failures import Failed
from .function import CodeChangedError, Function, LoadError
from .function_host import Mapped
from .saved_rows import SavedRows, Stretch
from .serving import Line
from .shard_files import ShardFiles
from .sifting import BadRow, Batch, Control, ShardFailedError, Sifter

TELL_EVERY = 0.2
_OURS_TO_RECORD = ("rows", "model_load_seconds")
_LONGEST_ERROR = 200
_MOST_PRINTED = 20  # bad rows, in the log


class _ShardAttempt:
    """One attempt on a shard: it maps the rows that no earlier attempt has saved, and writes the output."""

    def __init__(self, order: MapOrder, line: Line, function: Function, files: ShardFiles, saved: SavedRows) -> None:
        self._order, self._line, self._function, self._files, self._saved = order, line, function, files, saved
        self._untold: Json = {}
        self._told_at, self._worked_until = 0.0, self._clock()

    def map(self, control: Control) -> WorkerReply:
        order, saved = self._order, self._saved
        self._record_the_saved()
        self._function.on_answer = self._tell_if_due  # looking for bad rows is no hang
        sifter = Sifter(self._function, control, self._files.encoding, order.keys["max_rejects"], self._keep)
        try:
            sifter.sift(self._files.read(), order.keys["batch"], saved.has, set(order.suspects))
        except CodeChangedError:
            saved.discard()
            raise
        except BaseException:
            saved.save()
            raise
        finally:
            self._tell()
            for bad in [*sifter.rejects, *sifter.suspects][:_MOST_PRINTED]:
                row = reprlib.repr(_as_given(bad.row))
                _print(f"outlast: row {bad.place + 1:,} fails by itself: {row}\n{_text_of(bad.failure)}")
        if sifter.suspects:
            saved.save()
            count, first = plural(len(sifter.suspects), "row"), _line_of(sifter.suspects[0].failure)
            rest = "the rest are done" if control.rows else "no row has worked that would show them to be at fault"
            why = f"{count} failed, and {rest} ({first})"
            return WorkerReply(1, why=why, suspects=[bad.place for bad in [*sifter.suspects, *sifter.rejects]])
        return self._finish(sifter.rejects)

    def _finish(self, rejects: list[BadRow]) -> WorkerReply:
        rows_in = sum(each.stop - each.start for each in self._saved.stretches)
        rows_out = sum(each.rows_out for each in self._saved.stretches)
        try:
            if self._order.keeps_rows and rows_in != rows_out:
                raise OutlastError(f"it made {plural(rows_out, 'row')} of {rows_in:,}, and `keeps_rows` is set")
            patiently(lambda: self._files.write(self._saved.payloads), DEFAULT_OUTAGE)
        except OutlastError as error:
            self._saved.discard()  # or another attempt would only come to the same
            return WorkerReply(1, cause=Cause.BAD_OUTPUT.value, why=str(error))
        if rejects:
            patiently(lambda: self._write_rejects(rejects), DEFAULT_OUTAGE)
        # `rows` is summed, and so far counts only those that worked.
        record(rows=len(rejects), rows_written=rows_out, rows_dropped_by_error=len(rejects))
        return WorkerReply(rejects=len(rejects))

    def _write_rejects(self, rejects: list[BadRow]) -> None:
        path = os.path.join(os.path.dirname(self._order.env["OUTLAST_OUTPUT"]), REJECTS)
        with open(path, "w") as file:
            for place, row, failure in rejects:
                entry = {"task": self._order.env["OUTLAST_TASK"], "number": place + 1, "row": _as_given(row)}
                print(
                    json.dumps(entry | {"error": failure.error, "traceback": failure.trace}, default=plain), file=file
                )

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
        self._saved.add(Stretch(batch.start, stop, mapped.rows_out, seconds, recorded, bytearray(mapped.payload)))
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

    def __init__(self, line: Line, first: MapOrder) -> None:
        self._line, self._control = line, Control()
        self.function = Function(first, lambda read: line.tell(first.marker, read))
        self._inputs_digest, self._cpu_before = "", 0.0

    def serve(self, order: MapOrder) -> WorkerReply:
        self.function.set_variables(order.env)
        try:
            reply = self._open(order).map(self._control)
        except CodeChangedError:
            _print("outlast: the code has changed, so this shard starts afresh")
            open(order.env["OUTLAST_METRICS"], "w").close()
            return self.serve(order)
        except LoadError as error:
            reply = _failure(f"{order.keys['call']} could not be loaded by {sys.executable}", error.failure)
        except ShardFailedError as error:
            reply = _failure(error.why, error.failure)
        except extract.FAULTS as error:
            where = f"line {error.line} of its shard: " if isinstance(error, MalformedError) else ""
            _print(f"{CANNOT_START}: {where}{error}")
            reply = WorkerReply(1, why=printable(f"{where}{error}"))
        if reply.code and not reply.suspects and reply.cause != Cause.TRANSIENT:
            self.function.stop()  # so that the next attempt has whatever has been mended
        own = resource.getrusage(resource.RUSAGE_SELF)
        before, self._cpu_before = self._cpu_before, own.ru_utime + own.ru_stime + self.function.cpu
        return reply._replace(cpu=round(self._cpu_before - before, 4))

    def _open(self, order: MapOrder) -> _ShardAttempt:
        env = order.env
        if order.inputs != self._inputs_digest:  # the function may have read them as it loaded
            self._inputs_digest = order.inputs
            self.function.stop()
        with open(env["OUTLAST_INPUT"] + ".json") as file:
            wanted = json.load(file)
        if not os.path.exists(env["OUTLAST_INPUT"]):
            extract.fetch(wanted["piece"], env["OUTLAST_INPUT"], wanted["cache"], wanted["parcel"])
        files = ShardFiles(wanted["piece"], env["OUTLAST_INPUT"], env["OUTLAST_OUTPUT"])
        version = repr((self.function.ready(), order.inputs, files.encoding, wanted["piece"]["parts"]))
        folder, attempt = env["OUTLAST_TASK_DIR"], int(env["OUTLAST_ATTEMPT"])
        saved = patiently(lambda: SavedRows(folder, attempt, version, order.keeps_progress), DEFAULT_OUTAGE)
        return _ShardAttempt(order, self._line, self.function, files, saved)


def _failure(why: str, failure: Failed) -> WorkerReply:
    _print(f"outlast: {why}:\n{_text_of(failure)}")
    cause = Cause.TRANSIENT if failure.is_of_the_site else Cause.ERROR
    return WorkerReply(failure.code, cause=cause.value, why=f"{why} ({_line_of(failure)})")


def _as_given(row: object) -> object:
    try:
        return decode([row])[0]
    except (ValueError, RecursionError):  # in an input that was too large to be checked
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
    line, mapper = Line(), None
    signal.signal(signal.SIGTERM, _leave)
    for order in map(MapOrder._make, line.orders()):
        mapper = mapper or Mapper(line, order)
        line.report(order.marker, mapper.serve(order))
    if mapper:
        mapper.function.stop()
