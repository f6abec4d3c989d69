"""The files that outlast has brought into a project. They are not sent back, and only they may be replaced."""

from __future__ import annotations

import os
from typing import NamedTuple

from ..agent.staging.file_server import stamp_of
from ..base.io import records
from ..protocol.remote import Stamp
from ..rundir.folder import DEFAULT_PARENT

FETCHED = os.path.join(DEFAULT_PARENT, "fetched")  # for what has no place of its own in the project


class Entry(NamedTuple):
    """A file as it was written here, and as it was on its host."""

    digest: str
    here: Stamp
    there: Stamp


class Ledger:
    """A log, so that a command which is killed has still noted what it wrote."""

    def __init__(self, root: str) -> None:
        self._root, self._path = root, os.path.join(root, FETCHED, ".ledger")
        self._entries = {
            name: Entry(digest, Stamp(*here), Stamp(*there))
            for name, digest, here, there in records.Tail(self._path).read()
        }

    def get(self, path: str) -> Entry | None:
        return self._entries.get(os.path.relpath(path, self._root))

    def is_untouched(self, name: str) -> bool:
        """Whether that file, named from the project's root, is just as outlast wrote it."""
        path, entry = os.path.join(self._root, name), self._entries.get(name)
        return entry is not None and os.path.lexists(path) and stamp_of(os.lstat(path))[:2] == entry.here[:2]

    def note(self, path: str, entry: Entry) -> None:
        name = os.path.relpath(path, self._root)
        if not os.path.exists(self._path):
            records.make_folders(os.path.dirname(self._path))
            records.replace_file(os.path.join(self._root, FETCHED, ".gitignore"), b"*\n")
        records.append_to(self._path, records.encode([name, *entry]))
        self._entries[name] = entry

    def note_a_report(self, path: str) -> None:
        self.note(path, Entry("", stamp_of(os.lstat(path)), Stamp(0, 0, 0)))
