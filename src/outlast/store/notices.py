"""The notices of a run, and their receipts."""

from __future__ import annotations

import contextlib
import os

from ..base.io import records
from ..protocol.notices import RECEIPT, Notice, Receipt
from ..rundir.folder import RunFolder


def keys(folder: RunFolder) -> set[str]:
    with contextlib.suppress(OSError):
        return {name.removesuffix(RECEIPT) for name in os.listdir(folder.notices) if name[0] != "."}
    return set()


def load(folder: RunFolder, key: str) -> Notice | None:
    return next(map(Notice.from_json, records.Tail(os.path.join(folder.notices, key)).read()), None)


def receipt(folder: RunFolder, key: str) -> Receipt | None:
    return next(map(Receipt.from_json, records.Tail(os.path.join(folder.notices, key + RECEIPT)).read()), None)


def save(folder: RunFolder, key: str, record: Notice | Receipt) -> None:
    """As well as it can. A run folder that is full or gone is just what a user wants to be told of."""
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder.notices, 0o755)
        name = key + RECEIPT if isinstance(record, Receipt) else key
        records.replace_file(os.path.join(folder.notices, name), records.encode(record.to_json()))


def troubles(folder: RunFolder, session: str) -> list[str]:
    receipts = (receipt(folder, key) for key in sorted(keys(folder)) if key.startswith(session))
    return list(dict.fromkeys(text for each in receipts if each for text in each.troubles))
