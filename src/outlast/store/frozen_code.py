"""What differs between two versions of a recipe's frozen `code`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ..protocol.provenance import Change, ChangeKind
from ..provenance import files


class CodeVersion(NamedTuple):
    """One version: a copy in the run folder, or the files in the project that are about to be copied."""

    folder: str
    names: list[str]

    @classmethod
    def of_copy(cls, folder: str) -> CodeVersion:
        names: list[str] = []
        for top, folders, own in os.walk(folder):
            folders[:] = (name for name in folders if name != "__pycache__")
            links = (name for name in folders if os.path.islink(os.path.join(top, name)))
            names += (os.path.relpath(os.path.join(top, name), folder) for name in (*own, *links))
        return cls(folder, names)


def differences(old: CodeVersion, new: CodeVersion) -> Iterator[Change]:
    """Each names a file."""
    for name in sorted(set(old.names).difference(new.names)):
        yield Change(ChangeKind.GONE, name)
    for name in new.names:
        before, now = (os.path.join(each.folder, name) for each in (old, new))
        if file := files.read(now):
            earlier = files.read(before)
            if not (earlier and (earlier.checksum == file.checksum or earlier.meaning == file.meaning)):
                yield Change(ChangeKind.CHANGED, name, file.meaning)
        elif os.path.realpath(before) != os.path.realpath(now):  # a link to a folder
            yield Change(ChangeKind.CHANGED, name, os.path.realpath(now))
