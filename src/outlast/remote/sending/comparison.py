"""What must change in the project's copy, and what may not."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ...protocol.remote import FileKind, HeldFile, LocalFile, Origin
from ..content import digest_of
from .selection import Selection, look_at

_PROGRAMS_AND_SETTINGS = (
    ".py",
    ".sh",
    ".R",
    ".r",
    ".jl",
    ".sbatch",
    ".slurm",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
)


@dataclass
class Changes:
    """Paths are from the project's root."""

    new: list[LocalFile] = field(default_factory=list)
    replaced: list[LocalFile] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    same: list[LocalFile] = field(default_factory=list)  # though their stamps did not show it
    written_there: list[str] = field(default_factory=list)  # data that was sent, and that only the cluster has changed
    conflicts: list[HeldFile] = field(default_factory=list)

    @property
    def put(self) -> list[LocalFile]:
        return [*self.replaced, *self.new]

    def leave_out_logs(self) -> None:
        """A log that grows here, as under `tee`, is no reason to wait for a live run."""
        for files in (self.new, self.replaced):
            files[:] = (file for file in files if file.is_named or not file.path.endswith(".log"))


def compare(root: str, selection: Selection, held_files: list[HeldFile]) -> Changes:
    changes, held = Changes(), {each.path: each for each in held_files}
    for name, file in selection.files.items():
        there = held.get(name)
        if there is None:
            changes.new.append(file)
        elif there.origin is Origin.RESULT:
            if there.source != file.stamp and not _has_the_same_content(root, file, there):
                changes.conflicts.append(there)
        elif there.source == file.stamp and there.origin is not Origin.ALTERED:
            continue
        elif _has_the_same_content(root, file, there):
            changes.same.append(file)
        elif there.origin is Origin.SENT:
            changes.replaced.append(file)
        elif there.source == file.stamp and not _matters(file):
            changes.written_there.append(name)
        else:
            changes.conflicts.append(there)
    # Another recipe may need a file that this one does not, so that stays for as long as it is up to date.
    others = (each for each in held_files if each.origin is Origin.SENT and each.path not in selection.files)
    changes.deleted = [each.path for each in others if not _is_up_to_date(root, each, selection)]
    return changes


def _has_the_same_content(root: str, file: LocalFile, there: HeldFile) -> bool:
    return file.stamp.size == there.size and digest_of(os.path.join(root, file.path), file.kind) == there.digest


def _matters(file: LocalFile) -> bool:
    """Whether a run there would give other results than the files here call for."""
    return file.is_named or file.path.endswith(_PROGRAMS_AND_SETTINGS) or file.kind is not FileKind.PLAIN


def _is_up_to_date(root: str, there: HeldFile, selection: Selection) -> bool:
    if selection.is_whole and not there.is_named:  # git ignores it now, perhaps as a secret
        return False
    parts = there.path.split("/")
    if any("/".join(parts[:count]) in selection.files for count in range(1, len(parts))):  # a link takes its place
        return False
    for file in filter(None, (look_at(root, there.path, follows_links) for follows_links in (False, True))):
        if file.stamp == there.source or _has_the_same_content(root, file, there):
            is_a_link = file.kind is FileKind.LINK
            return not (is_a_link and any(name.startswith(f"{there.path}/") for name in selection.named))
    return False
