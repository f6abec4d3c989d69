"""What a `map`'s worker says of an attempt that has gone wrong, in its log and to its agent."""

from __future__ import annotations

import sys

from ...agent.signatures import CANNOT_START
from ...agent.staging import extract
from ...base.recording import record_in
from ...base.text import printable, shorten
from ...formats.text.rows import MalformedError
from ...protocol.causes import Cause
from ...protocol.worker import MapOrder, WorkerReply
from .bad_rows import ShardFailedError
from .encoding import OutvotedError
from .failures import Failed
from .function import CodeChangedError, LoadError

FAULTS = (LoadError, ShardFailedError, *extract.FAULTS)
_LONGEST_ERROR = 200


def reply_to(error: Exception, order: MapOrder) -> WorkerReply:
    """For one of the `FAULTS`."""
    if isinstance(error, LoadError):
        why = (
            "its `chat` could not start"
            if order.body.chat
            else f"{order.body.call} could not be loaded by {sys.executable}"
        )
        return _failure(why, error.failure)
    if isinstance(error, ShardFailedError):
        return _failure(error.why, error.failure)
    where = f"line {error.line} of its shard: " if isinstance(error, MalformedError) else ""
    log(f"{CANNOT_START}: {where}{error}")
    return WorkerReply(1, why=printable(f"{where}{error}"))


def calls_for_a_new_load(reply: WorkerReply) -> bool:
    """So that the next attempt has whatever has been fixed."""
    return bool(reply.code and not reply.suspects and reply.cause != Cause.TRANSIENT)


def start_afresh(
    error: CodeChangedError | OutvotedError, outvoted: list[OutvotedError], order: MapOrder, load_seconds: float
) -> list[OutvotedError]:
    """Returns the columns whose types are now settled."""
    open(order.env["OUTLAST_METRICS"], "w").close()
    record_in(order.env["OUTLAST_METRICS"], {"model_load_seconds": round(load_seconds, 4)})
    if isinstance(error, CodeChangedError):
        log("outlast: the code has changed, so this shard starts afresh")
        return []
    log(f'outlast: "{error.column}" is {error.kind} in most rows, so this shard starts afresh')
    return [*outvoted, error]


def text_of(failure: Failed) -> str:
    return failure.trace.rstrip() or failure.error


def line_of(failure: Failed) -> str:
    return printable(shorten(failure.error, _LONGEST_ERROR))


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _failure(why: str, failure: Failed) -> WorkerReply:
    if failure.is_of_the_setup:
        log(f"outlast: {failure.error}")
        return WorkerReply(1, why=printable(failure.error), cannot_load=True)
    log(f"outlast: {why}:\n{text_of(failure)}")
    cause = Cause.TRANSIENT if failure.is_of_the_site else Cause.ERROR
    return WorkerReply(failure.code, cause=cause.value, why=f"{why} ({line_of(failure)})")
