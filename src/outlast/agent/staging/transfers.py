"""Shards and code for SSH hosts that lack them. An attempt asks by making a folder, and is sent a tar file there."""

from __future__ import annotations

import io
import os
import shutil
import tarfile
import time
from pathlib import Path

from ...base.errors import OutlastError
from ...base.io.records import make_folders
from ...protocol.plan import FILES, Piece
from ...rundir.paths import PARCEL_DATA, PARCEL_END
from . import splits

LOOK_EVERY = 0.05
WHOLE_PARCEL = b"ok"  # what the end says, unless it says why there is none
_SHARD = "shard"


def pack(piece: Piece, out: io.RawIOBase, scratch: str, cache: str) -> None:
    with tarfile.open(fileobj=out, mode="w|", bufsize=1 << 18, dereference=piece["format"] == FILES) as parcel:
        if piece["format"] == FILES:
            splits.check_sources(piece)
            for path, name in _names(piece).items():
                parcel.add(path, name)
        else:
            splits.extract(piece, os.path.join(scratch, _SHARD), cache)
            parcel.add(os.path.join(scratch, _SHARD), _SHARD)


def pack_code(code: str, out: io.RawIOBase) -> None:
    with tarfile.open(fileobj=out, mode="w|", bufsize=1 << 18) as parcel:
        parcel.add(code, ".", filter=lambda member: None if "__pycache__" in member.name else member)


def unpack_when_whole(folder: str, unpacked: str) -> None:
    """It waits for as long as the attempt lives, since a dropped connection comes back."""
    make_folders(folder)
    end = Path(folder, PARCEL_END)
    while not (end.exists() and (last_word := end.read_bytes())):
        time.sleep(LOOK_EVERY)
    if last_word != WHOLE_PARCEL:
        raise OutlastError(last_word.decode(errors="replace"))
    with tarfile.open(os.path.join(folder, PARCEL_DATA)) as parcel:
        parcel.extraction_filter = lambda member, _: member  # it is our own coordinator's
        parcel.extractall(unpacked)


def receive(piece: Piece, folder: str, target: str) -> None:
    unpacked = target + ".d"
    unpack_when_whole(folder, unpacked)
    if piece["format"] == FILES:
        splits.write_list([os.path.join(unpacked, name) for name in _names(piece).values()], target)
    else:
        shutil.rmtree(target, ignore_errors=True)
        os.replace(os.path.join(unpacked, _SHARD), target)


def _names(piece: Piece) -> dict[str, str]:
    """Each file keeps its whole path, since a folder's name is often a label."""
    return {path: path.lstrip("/") for path, *_ in piece["parts"]}
