"""Requests to a live coordinator, from any host: a small file each, removed once it is in the journal."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from ..base.io import bell, records
from ..base.io.records import Json
from ..protocol.codec import ProtocolError
from ..protocol.requests import Request, decode_request
from ..rundir.folder import RunFolder


def send(folder: RunFolder, request: Request) -> str:
    path = os.path.join(folder.requests, f"{time.time_ns():020}-{os.urandom(3).hex()}")
    records.replace_file(path, records.encode(request.to_json()))
    bell.ring(folder.id, bell.COORDINATOR)
    return path


def pending(folder: RunFolder, but: Collection[str] = ()) -> list[tuple[str, Request | None]]:
    """In order. None stands for a request of a later release."""
    paths = [os.path.join(folder.requests, name) for name in sorted(os.listdir(folder.requests)) if name[0] != "."]
    return [(path, _decode(data)) for path in paths if path not in but for data in records.Tail(path).read()]


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _decode(data: Json) -> Request | None:
    try:
        return decode_request(data)
    except ProtocolError:
        return None
