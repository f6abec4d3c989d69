"""What an error in a `map`'s function says about the rows that it was given."""

from __future__ import annotations

import re
import socket
import traceback
from typing import NamedTuple

from ...agent.signatures import DISK_FULL, SIGNATURES
from ...base.io.retry import may_pass
from ...protocol.causes import Cause, Hint
from ..serving import breaks_the_gpu_context

_OF_THE_NETWORK = (ConnectionError, TimeoutError, socket.gaierror, socket.timeout)
_OF_THE_DATA = (ValueError, LookupError, TypeError)  # whose messages may quote a row
_WORDS_OF_THE_SITE = [
    *(
        each.pattern
        for each in SIGNATURES
        if each.cause in (Cause.TRANSIENT, Cause.NODE_FAULT) or each.hint is Hint.FINAL
    ),
    DISK_FULL,
    r"(?i)RateLimitError|Too Many Requests|Service Unavailable|Bad Gateway|Gateway Time-?out|Internal Server Error",
]
# A server's way to say that the fault is its own, or that it will not serve us for now.
_STATUSES_OF_THE_SITE = {401, 408, 429, *range(500, 600)}


class Failed(NamedTuple):
    """Why a batch, or the loading, has made nothing."""

    error: str  # one line
    trace: str = ""
    is_of_the_site: bool = False  # it speaks of the network, a disk or hardware, and so says nothing about the rows
    is_deadly: bool = False  # the process is gone, or of no more use
    code: int = 1


def failure_of(error: BaseException) -> Failed:
    """While it is being handled."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    line, is_of_the_site = _said_by(error).partition("\n")[0], may_pass(error) or any(map(_is_of_the_site, chain))
    return Failed(
        line, traceback.format_exc(), is_of_the_site, any(breaks_the_gpu_context(_said_by(each)) for each in chain)
    )


def _said_by(error: BaseException) -> str:
    return "".join(
        traceback.format_exception_only(type(error), error)[-1 if isinstance(error, SyntaxError) else 0 :]
    ).strip()


def _is_of_the_site(error: BaseException) -> bool:
    if isinstance(error, _OF_THE_NETWORK):
        return True
    holders = error, getattr(error, "response", None)
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code"))
    if any(isinstance(status, int) and status in _STATUSES_OF_THE_SITE for status in statuses):
        return True
    return not isinstance(error, _OF_THE_DATA) and any(re.search(each, _said_by(error)) for each in _WORDS_OF_THE_SITE)
