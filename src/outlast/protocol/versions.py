"""Versions of a user's code, as results carry them.

That of frozen code is its digest. Otherwise it is the git commit, then `+` and a fingerprint; either may be missing.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection

_NAME_DIGITS = 6


def fingerprint(checksums: dict[str, int]) -> str:
    """Its first digits tell which files, so that commands which name others are not taken for other versions."""
    names, contents = (zlib.crc32(repr(list(part)).encode()) for part in (checksums, checksums.values()))
    return f"{names:08x}"[:_NAME_DIGITS] + f"{contents:08x}"[:_NAME_DIGITS]


def version_of(code: str, programs: str) -> str:
    return f"{code}+{programs}" if programs else code


def are_mixed(versions: Collection[str]) -> bool:
    """Whether they show more than one commit or frozen copy, or the same files with different contents."""
    parts = [version.partition("+")[::2] for version in versions if version]
    fingerprints = {programs for _, programs in parts if programs}
    is_edited = len({each[:_NAME_DIGITS] for each in fingerprints}) < len(fingerprints)
    return is_edited or len({code for code, _ in parts if code}) > 1
