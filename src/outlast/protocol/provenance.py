"""What results were made from, and what has changed since."""

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import field
from typing import Any, NamedTuple

from ..base.structs import struct
from .codec import Code, Record

SPOILED = "?"  # in place of the digest of a file that was written while an attempt used it. Nothing agrees with it
_NAME_DIGITS = 6


@struct
class Manifest(Record):
    """Some of what an attempt is made from. Attempts share manifests, so each is sent and stored once."""

    id: str
    files: dict[str, str] = field(default_factory=dict)  # digests, by path from the project's folder
    inputs: dict[str, str] = field(default_factory=dict)  # digests, by the text in the stage's `inputs`
    variables: list[str] = field(default_factory=list)  # names. Their digests are in the plan

    @classmethod
    def of(cls, files: dict[str, str], inputs: dict[str, str], variables: list[str]) -> "Manifest":
        import hashlib  # slow to load, and many agents never need it

        content = json.dumps([files, inputs, variables], sort_keys=True)
        return cls(hashlib.sha256(content.encode()).hexdigest()[:12], files, inputs, variables)


class TaskManifests(NamedTuple):
    """The ids of a running attempt's manifests, so far."""

    task: int
    manifests: list[str]


class ChangeKind(Code):
    """How something that a result was made from differs now."""

    CHANGED = "changed"
    GONE = "gone"
    REWRITTEN = "rewritten"  # while the attempt ran
    # These two are events. No later look at the files would find them again, so they are remembered.
    NEED = "need"  # a stage that it needed has other results
    RESUMED = "resumed"  # from progress that was stale


class Change(NamedTuple):
    """One reason why a result, or saved progress, is stale."""

    kind: ChangeKind
    subject: str  # as the user is told it, such as `model.py` or `$LR`
    now: str = ""  # a digest of what it has become, so that a change which was kept can be told from the next

    @property
    def is_an_event(self) -> bool:
        return self.kind in (ChangeKind.NEED, ChangeKind.RESUMED)

    def describe(self) -> str:
        return _SENTENCES[self.kind].format(self.subject)

    def to_json(self) -> list[str]:
        return list(self)

    @classmethod
    def from_json(cls, row: list[Any]) -> "Change":
        return cls(ChangeKind(row[0]), *row[1:])


_SENTENCES = {
    ChangeKind.CHANGED: "{} has changed",
    ChangeKind.GONE: "{} is gone",
    ChangeKind.REWRITTEN: "{} was written while the task ran",
    ChangeKind.NEED: "the results of {} have changed",
    ChangeKind.RESUMED: "stale progress was resumed",
}

Changes = tuple[Change, ...]


@struct
class ChangedTasks(Record):
    """Tasks whose files have changed in the same way."""

    tasks: list[int]  # as spans
    changes: list[Change]


class Verdict(Code):
    """What becomes of work that may be stale. The first two are the answers to `--stale`."""

    RERUN = "rerun"
    KEEP = "keep"
    MARK = "mark"  # it stays for now, and counts as stale
    CURRENT = "current"  # the change has been undone


def fingerprint(checksums: Mapping[str, object]) -> str:
    """Its first digits tell which files, so that commands which name others are not taken for other versions."""
    names, contents = (zlib.crc32(repr(list(part)).encode()) for part in (checksums, checksums.values()))
    return f"{names:08x}"[:_NAME_DIGITS] + f"{contents:08x}"[:_NAME_DIGITS]


def is_of_the_same_files(one: str, other: str) -> bool:
    return one[:_NAME_DIGITS] == other[:_NAME_DIGITS]


def fingerprint_of(manifests: Iterable[Manifest]) -> str:
    """Of what the files mean. A file that resumed progress has seen in two versions counts with both."""
    meanings: dict[str, set[str]] = {}
    for name, digest in (entry for each in manifests for entry in each.files.items()):
        meanings.setdefault(name, set()).add(digest.rpartition(":")[2])
    return fingerprint({name: sorted(meanings[name]) for name in sorted(meanings)}) if meanings else ""


def version_of(code: str, programs: str) -> str:
    return f"{code}+{programs}" if programs else code


def are_mixed(versions: Collection[str]) -> bool:
    """Whether they show more than one commit or frozen copy, or the same files with different contents."""
    parts = [version.partition("+")[::2] for version in versions if version]
    fingerprints = {programs for _, programs in parts if programs}
    is_edited = len({each[:_NAME_DIGITS] for each in fingerprints}) < len(fingerprints)
    return is_edited or len({code for code, _ in parts if code}) > 1
