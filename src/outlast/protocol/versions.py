"""Versions of a user's code, as results carry them.

That of frozen code is its digest. Otherwise it is the git commit, then `+` and a fingerprint; either may be missing.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Mapping

from .provenance import Manifest

_NAME_DIGITS = 6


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
