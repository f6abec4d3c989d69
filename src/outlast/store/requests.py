"""Requests to a live coordinator, from any host: a small file each, removed once it is in the journal."""

from __future__ import annotations

import contextlib
import os
import time

from ..base import records
from ..base.records import Json
from .folder import RunFolder


def send(folder: RunFolder, request: Json) -> str:
    path = os.path.join(folder.requests, f"{time.time_ns():020}-{os.urandom(3).hex()}")
    records.replace_file(path, records.encode(request))
    return path


def pending(folder: RunFolder) -> list[tuple[str, Json]]:
    paths = [os.path.join(folder.requests, name) for name in sorted(os.listdir(folder.requests)) if name[0] != "."]
    return [(path, request) for path in paths for request in records.Tail(path).read()]


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
