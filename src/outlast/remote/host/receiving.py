"""The login node's side of sending. It changes only files that it has received, and each in one step."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...agent.staging.file_server import kind_of, stamp_of
from ...base.errors import OutlastError
from ...base.io.channel import Channel
from ...protocol import remote
from ...protocol.remote import HeldFile, LocalFile, Origin, Stamp
from ...rundir.project_copy import ProjectCopy
from ..content import Draft, digest_of

_MANIFEST = "manifest"
_PRIVATE = 0o700


class _Entry(NamedTuple):
    """A file that is the same on both sides, or was when it was last looked at."""

    is_sent: bool  # otherwise it was there already
    digests: list[str]  # its content's. Two while it is being replaced
    here: Stamp | None
    source: Stamp | None
    is_named: bool = False


class Receiver:
    """For one command, which holds the copy's lock. `is_a_result` takes a path in the project."""

    def __init__(self, copy: ProjectCopy, is_a_result: Callable[[str], bool]) -> None:
        self._copy, self._is_a_result = copy, is_a_result
        self._manifest = {
            name: _Entry(is_sent, digests, here and Stamp(*here), source and Stamp(*source), is_named)
            for name, (is_sent, digests, here, source, is_named) in copy.read(_MANIFEST).items()
        }
        self._seen: dict[str, tuple[HeldFile, Stamp]] = {}

    def held_files(self, sizes: dict[str, int]) -> list[HeldFile]:
        for name in self._manifest:
            self._look_at(name, sizes.get(name))
        # A link that was sent gives way to the files that are offered below it, so what it leads to does not count.
        sent = {name for name, (held, _) in self._seen.items() if held.origin is Origin.SENT}
        for name in sizes:
            if name not in self._manifest and sent.isdisjoint(_parents(name)):
                self._look_at(name, sizes[name])
        return [held for held, _ in self._seen.values()]

    def update(self, update: remote.Update, channel: Channel[remote.Message], before_a_change: str) -> None:
        """`before_a_change` names a note that is emptied first, if any file changes."""
        incoming = self._copy.at("incoming")
        shutil.rmtree(incoming, ignore_errors=True)
        try:
            os.mkdir(incoming, _PRIVATE)
            drafts = [os.path.join(incoming, str(place)) for place in range(len(update.put))]
            digests = [_receive(file, draft, channel) for file, draft in zip(update.put, drafts, strict=True)]
            self._check_nothing_has_changed(update)
            if update.put or update.delete:
                self._copy.write(before_a_change, {})
            self._apply(update, drafts, digests)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)

    def accept_changes(self) -> None:
        """After `prepare`, which may rewrite files that were sent, such as a lock file."""
        for name, entry in self._manifest.items():
            seen = self._seen.get(name)
            if entry.is_sent and not (seen and seen[0].origin in (Origin.ALTERED, Origin.RESULT)):
                self._manifest[name] = entry._replace(here=self._stamp(name))
        self._save()

    def _look_at(self, name: str, offered_size: int | None) -> None:
        try:
            status = os.lstat(self._path(name))
        except (FileNotFoundError, NotADirectoryError):
            return
        if not (stat.S_ISDIR(status.st_mode) and self._holds_only_sent_files(self._path(name))):
            self._seen[name] = self._describe(name, status, offered_size), stamp_of(status)

    def _describe(self, name: str, status: os.stat_result, offered_size: int | None) -> HeldFile:
        entry, stamp = self._manifest.get(name), stamp_of(status)
        if entry and entry.here == stamp:
            origin, size = Origin.SENT if entry.is_sent else Origin.FOREIGN, (entry.source or stamp).size
            return HeldFile(name, origin, size, entry.digests[-1], entry.source, entry.is_named)
        is_sent = entry is not None and entry.is_sent
        may_be_intact = entry is not None and is_sent and (entry.here or stamp).size == stamp.size
        is_readable = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        is_worth_reading = is_readable and (stamp.size == offered_size or may_be_intact)
        digest = digest_of(self._path(name), kind_of(status)) if is_worth_reading else ""
        if entry is None or not is_sent:
            return HeldFile(name, Origin.FOREIGN, stamp.size, digest)
        if self._is_a_result(name):
            return HeldFile(name, Origin.RESULT, stamp.size, digest, entry.source)
        if digest not in entry.digests:
            return HeldFile(name, Origin.ALTERED, stamp.size, digest, entry.source)
        return HeldFile(name, Origin.SENT, stamp.size, digest, None, entry.is_named)

    def _check_nothing_has_changed(self, update: remote.Update) -> None:
        """A task, or the user, may have written one of these files during a long transfer."""
        deleted = set(update.delete)
        for name in (*deleted, *(file.path for file in update.put)):
            path, seen = self._path(name), self._seen.get(name)
            is_a_file = os.path.islink(path) or os.path.isfile(path)
            if is_a_file and deleted.isdisjoint(_parents(name)) and self._stamp(name) != (seen and seen[1]):
                raise OutlastError(f"{path} changed while files were being sent, so none has been. Try again.")

    def _holds_only_sent_files(self, folder: str) -> bool:
        paths = (
            os.path.join(top, name) for top, _, names in os.walk(folder) for name in names if "__pycache__" not in top
        )
        return all(os.path.relpath(path, self._copy.root) in self._manifest for path in paths)

    def _apply(self, update: remote.Update, drafts: list[str], digests: list[str]) -> None:
        for file in update.same:
            held, stamp = self._seen.pop(file.path)
            self._manifest[file.path] = _Entry(
                held.origin is not Origin.FOREIGN, [held.digest], stamp, file.stamp, file.is_named
            )
        # Written down first, so that these are known as ours even if this node dies halfway.
        for file, digest in zip(update.put, digests, strict=True):
            earlier = [self._seen.pop(file.path)[0].digest] if file.path in self._seen else []
            self._manifest[file.path] = _Entry(True, [*earlier, digest], None, None)
        self._save()
        for name in update.delete:
            self._delete(name)
        for folder in {*update.folders, *(os.path.dirname(file.path) for file in update.put)}:
            self._make_folder(folder)
        for file, draft, digest in zip(update.put, drafts, digests, strict=True):
            if os.path.isdir(path := self._path(file.path)) and not os.path.islink(path):
                shutil.rmtree(path)  # it held only files that were sent
            _move(draft, path)
            self._manifest[file.path] = _Entry(True, [digest], self._stamp(file.path), file.stamp, file.is_named)
        self._save()

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(name))
        del self._manifest[name]
        with contextlib.suppress(OSError):
            for parent in _parents(name):
                os.rmdir(self._path(parent))

    def _make_folder(self, name: str) -> None:
        for each in reversed([name, *_parents(name)]):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._path(each), _PRIVATE)

    def _stamp(self, name: str) -> Stamp | None:
        path = self._path(name)
        return stamp_of(os.lstat(path)) if os.path.lexists(path) else None

    def _path(self, name: str) -> str:
        return os.path.join(self._copy.root, name)

    def _save(self) -> None:
        self._copy.write(_MANIFEST, self._manifest)


def _receive(file: LocalFile, path: str, channel: Channel[remote.Message]) -> str:
    """Returns its digest."""
    draft = Draft(path, file.kind, _PRIVATE)
    try:
        while True:
            part, data = channel.receive()
            assert isinstance(part, remote.FilePart)
            if part.trouble:
                raise OutlastError(f"{file.path} could not be sent ({part.trouble}), so nothing has been. Try again.")
            draft.add(data)
            if part.is_last:
                return draft.finish()
    except BaseException:
        draft.discard()  # NFS keeps a file that is open
        raise


def _move(draft: str, path: str) -> None:
    """The user may have linked a folder of the copy to another filesystem."""
    if os.lstat(draft).st_dev != os.stat(os.path.dirname(path)).st_dev:
        draft = shutil.move(draft, os.path.join(os.path.dirname(path), f".{os.urandom(6).hex()}"))
    os.replace(draft, path)


def _parents(name: str) -> Iterator[str]:
    """The nearest first."""
    while name := os.path.dirname(name):
        yield name
