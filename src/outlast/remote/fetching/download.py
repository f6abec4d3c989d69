"""Writing a host's files into the project, whole or not at all, and never over the user's own work."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ...agent.staging.file_server import kind_of, stamp_of
from ...protocol import remote
from ...protocol.remote import RemoteFile
from ..connection import Connection
from ..content import Draft, digest_of
from ..ledger import Entry, Ledger


@dataclass
class Fetched:
    """Paths are from the project's root. These fields are in the command's JSON."""

    fetched: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # as they are here, since they were changed or made here
    failed: dict[str, str] = field(default_factory=dict)  # each with why


class Download:
    """It can be repeated over another connection, and then goes on with the files that are left."""

    def __init__(self, root: str) -> None:
        self._root, self._ledger, self.result = root, Ledger(root), Fetched()
        self._settled: set[str] = set()
        self._wanted: dict[str, RemoteFile] = {}
        self._draft: Draft | None = None

    def over(self, connection: Connection, request: remote.ListFiles) -> None:
        found = remote.RemoteFiles.from_json(connection.request(request))
        self.result.failed |= dict.fromkeys(found.missing, f"it is not on {connection.host}")
        files = [file for file in found.files if file.target not in self._settled]
        self._wanted = {file.target: file for file in files if self._is_needed(file)}
        try:
            connection.request(remote.ReadFiles(list(self._wanted.values())), self._take_part)
        finally:
            if self._draft:
                self._draft.discard()
                self._draft = None

    def _is_needed(self, file: RemoteFile) -> bool:
        """Otherwise it is settled."""
        path = self._path(file)
        parts = file.target.split("/")
        if os.path.isabs(file.target) or {"..", ".git"}.intersection(parts):
            self.result.failed[file.target] = "it lies outside the project, or in .git"
        elif not os.path.lexists(path):
            return True
        elif os.path.isdir(path) and not os.path.islink(path):
            self.result.kept.append(file.target)
        elif self._is_as_fetched(path):
            entry = self._ledger.get(path)
            if entry and entry.there != file.stamp:
                return True
            self.result.unchanged.append(file.target)
        elif stamp_of(os.lstat(path)) == file.stamp:  # both machines see this one file
            self.result.unchanged.append(file.target)
        elif os.lstat(path).st_size == file.stamp.size:  # it may be the same
            return True
        else:
            self.result.kept.append(file.target)
        self._settled.add(file.target)
        return False

    def _is_as_fetched(self, path: str) -> bool:
        entry, status = self._ledger.get(path), os.lstat(path)
        if entry is None or entry.here.size != status.st_size:
            return False
        return entry.here == stamp_of(status) or entry.digest == digest_of(path, kind_of(status))

    def _take_part(self, part: remote.FilePart, data: bytes) -> None:
        file = self._wanted[part.path]
        if self._draft is None:
            folder = os.path.dirname(self._path(file))
            os.makedirs(folder, exist_ok=True)
            self._draft = Draft(os.path.join(folder, f".outlast-{os.urandom(6).hex()}"), file.kind, 0o777)
        self._draft.add(data)
        if part.is_last:
            if part.trouble:
                self.result.failed[file.target] = part.trouble
            else:
                self._put_in_place(file, self._draft)
            self._draft.discard()
            self._draft = None
            self._settled.add(file.target)

    def _put_in_place(self, file: RemoteFile, draft: Draft) -> None:
        """It looks again, since the user may have saved the file during a long transfer."""
        path, digest = self._path(file), draft.finish()
        if not os.path.lexists(path):
            os.replace(draft.path, path)
            self.result.fetched.append(file.target)
        elif os.lstat(path).st_size == file.stamp.size and digest_of(path, kind_of(os.lstat(path))) == digest:
            self.result.unchanged.append(file.target)
        elif self._is_as_fetched(path):
            os.replace(draft.path, path)
            self.result.fetched.append(file.target)
        else:
            self.result.kept.append(file.target)
            return
        self._ledger.note(path, Entry(digest, stamp_of(os.lstat(path)), file.stamp))

    def _path(self, file: RemoteFile) -> str:
        return os.path.join(self._root, file.target)
