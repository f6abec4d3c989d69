"""Copies a task's shard to the node, then becomes the task. Run as `extract TARGET COMMAND...`.

The split to copy is described in TARGET.json, since one made of many files can outgrow a command line.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import TYPE_CHECKING

from ...base.errors import OutlastError
from ...base.io.records import bytes_in, changed_at
from ...base.io.retry import VISIBLE_WITHIN
from ...base.process import signals
from ...formats.compression import DamagedError
from ...formats.text import rows
from ..signatures import CANNOT_START, GONE
from .splits import InputChangedError, extract

if TYPE_CHECKING:  # this starts once for every shard
    from ...protocol.plan import InputSplit

POLL_EVERY = 0.25
FAULTS = (OSError, OutlastError, DamagedError, InputChangedError, rows.MalformedError)


def _await_output(split: InputSplit, seconds: float) -> None:
    """That of the shard above, which may not have reached this node, or may still look like the one before it."""
    (path, written_at, size, _), deadline = split["parts"][0], time.monotonic() + seconds
    while True:
        with contextlib.suppress(FileNotFoundError):
            if os.path.lexists(path) and bytes_in(path) == size and changed_at(path) == written_at:
                return
        if time.monotonic() >= deadline:
            raise OutlastError(f"{path} {GONE}. Run that shard again with --redo")
        time.sleep(POLL_EVERY)


def fetch(split: InputSplit, draft: str, cache: str, upload: str | None) -> None:
    """`upload` is set on SSH hosts, which may lack the input, the same version of it, or a library to read it."""
    try:
        if split["format"] == "whole":
            _await_output(split, 0 if upload else VISIBLE_WITHIN)
        extract(split, draft, cache)
    except FAULTS:
        if not upload:
            raise
        from . import transfers

        transfers.receive(split, upload, draft)


def main() -> None:
    target, *command = sys.argv[1:]
    try:
        with open(target + ".json") as file:
            order = json.load(file)
        draft = f"{target}.{os.getpid()}"  # with `launch: per_gpu` several processes do this at once
        fetch(order["piece"], draft, order["cache"], order["parcel"])
        try:
            os.replace(draft, target)
        except OSError:
            if not os.path.isdir(target):  # else another was first
                raise
        signals.reset_before_exec()
        os.execvp(command[0], command)
    except FAULTS as error:
        sys.exit(f"{CANNOT_START}: {'its input is ' * isinstance(error, DamagedError)}{error}")
