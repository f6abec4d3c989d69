"""Shards and code for SSH hosts that lack them. An attempt asks by making a folder, and is sent a tar file there."""

from __future__ import annotations

import io
import os
import shutil
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ...base.errors import OutlastError
from ...base.io.records import make_folders
from ...protocol.plan import FILES, InputSplit
from ...rundir.paths import UPLOAD_DATA, UPLOAD_END
from . import splits

POLL_EVERY = 0.05
WHOLE_UPLOAD = b"ok"  # what the end says, unless it says why there is none
NOWHERE = b"no such file or folder was found"
COPY = "copy"
_SHARD = "shard"


def pack(split: InputSplit, out: io.RawIOBase, scratch: str, cache: str) -> None:
    with tarfile.open(fileobj=out, mode="w|", bufsize=1 << 18, dereference=split["format"] == FILES) as upload:
        if split["format"] == FILES:
            splits.check_sources(split)
            for path, name in _names(split).items():
                upload.add(path, name)
        else:
            splits.extract(split, os.path.join(scratch, _SHARD), cache)
            upload.add(os.path.join(scratch, _SHARD), _SHARD)


def pack_code(code: str, out: io.RawIOBase) -> None:
    with tarfile.open(fileobj=out, mode="w|", bufsize=1 << 18) as upload:
        upload.add(code, ".", filter=lambda member: None if "__pycache__" in member.name else member)


def pack_copy(path: str, out: io.RawIOBase | BinaryIO) -> None:
    """Of a file or a folder, which is unpacked under the name `COPY`."""
    with tarfile.open(fileobj=out, mode="w|", bufsize=1 << 18) as upload:
        upload.add(os.path.realpath(path), COPY)


def unpack_when_whole(folder: str, unpacked: str, while_waiting: Callable[[], None] = lambda: None) -> None:
    """It waits for as long as the attempt lives, since a dropped connection comes back."""
    make_folders(folder)
    end = Path(folder, UPLOAD_END)
    while not (end.exists() and (last_word := end.read_bytes())):
        while_waiting()
        time.sleep(POLL_EVERY)
    if last_word != WHOLE_UPLOAD:
        raise OutlastError(last_word.decode(errors="replace"))
    with tarfile.open(os.path.join(folder, UPLOAD_DATA)) as upload:
        upload.extraction_filter = lambda member, _: member  # it is our own coordinator's
        upload.extractall(unpacked)


def receive(split: InputSplit, folder: str, target: str) -> None:
    unpacked = target + ".d"
    unpack_when_whole(folder, unpacked)
    if split["format"] == FILES:
        splits.write_list([os.path.join(unpacked, name) for name in _names(split).values()], target)
    else:
        shutil.rmtree(target, ignore_errors=True)
        os.replace(os.path.join(unpacked, _SHARD), target)


def _names(split: InputSplit) -> dict[str, str]:
    """Each file keeps its whole path, since a folder's name is often a label."""
    return {path: path.lstrip("/") for path, *_ in split["parts"]}
