"""What an error in a `map`'s function says about the rows that it was given."""

from __future__ import annotations

import re
import socket
import traceback
from typing import Any, NamedTuple

from ...agent.signatures import DISK_FULL, SIGNATURES
from ...base.io.retry import may_pass
from ...base.text import duration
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
    r"Server ?[Dd]isconnected",
]
# A server's way to say that the fault is its own, or that it will not serve us for now.
TOO_MANY_REQUESTS, _SERVER_ERRORS = 429, range(500, 600)
_STATUSES_OF_THE_SITE = {401, 408, TOO_MANY_REQUESTS, *_SERVER_ERRORS}


class Failed(NamedTuple):
    """Why a batch, or the loading, has made nothing."""

    error: str  # one line
    trace: str = ""
    is_of_the_site: bool = False  # it speaks of the network, a disk or hardware, and so says nothing about the rows
    is_deadly: bool = False  # the process is gone, or of no more use
    code: int = 1
    status: int = 0  # of HTTP
    retry_after: float = 0  # seconds, as the server has asked
    is_timeout: bool = False  # by the `map`'s own `timeout`
    is_of_the_setup: bool = False  # it would be the same for every row and every shard

    @property
    def is_of_the_server(self) -> bool:
        """Then the server may be sick, or may be unable to handle these rows."""
        return self.status in _SERVER_ERRORS or self.is_timeout


class SetupError(Exception):
    """A `chat` cannot work as it is set up. The message is the whole story."""


def timed_out(seconds: float) -> Failed:
    return Failed(f"it passed the `timeout` of {duration(seconds)}", is_timeout=True)


def failure_of(error: BaseException) -> Failed:
    """While it is being handled."""
    if isinstance(error, SetupError):
        return Failed(str(error), is_of_the_setup=True)
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    line, is_of_the_site = _said_by(error).partition("\n")[0], may_pass(error) or any(map(_is_of_the_site, chain))
    is_deadly = any(breaks_the_gpu_context(_said_by(each)) for each in chain)
    status, wait = next(filter(None, map(_status_of, chain)), 0), max(map(_retry_after, chain))
    return Failed(line, traceback.format_exc(), is_of_the_site, is_deadly, status=status, retry_after=wait)


def _attributes(error: BaseException, *names: str) -> list[Any]:
    """Of the error and its response, where HTTP libraries keep them."""
    return [getattr(holder, name, None) for holder in (error, getattr(error, "response", None)) for name in names]


def _status_of(error: BaseException) -> int:
    return next((each for each in _attributes(error, "status", "status_code") if isinstance(each, int)), 0)


def _retry_after(error: BaseException) -> float:
    texts = (str(each.get("Retry-After")) for each in _attributes(error, "headers") if hasattr(each, "get"))
    return next((float(text) for text in texts if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text)), 0)


def _said_by(error: BaseException) -> str:
    return "".join(
        traceback.format_exception_only(type(error), error)[-1 if isinstance(error, SyntaxError) else 0 :]
    ).strip()


def _is_of_the_site(error: BaseException) -> bool:
    if isinstance(error, _OF_THE_NETWORK) or _status_of(error) in _STATUSES_OF_THE_SITE:
        return True
    return not isinstance(error, _OF_THE_DATA) and any(re.search(each, _said_by(error)) for each in _WORDS_OF_THE_SITE)
