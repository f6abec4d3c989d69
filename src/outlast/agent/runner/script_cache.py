"""Spares short tasks the reading of their script, where they differ from an earlier one only in numbers."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...provenance.files import name_in
from ...provenance.lookups import Lookups
from ...provenance.scan import Scan
from ..attempts.sources import Sources
from ..launch.work import StageSetup, Work

MOST_ENTRIES = 256
_NUMBER = re.compile(r"(?<![\w$])\d+")


class _Entry(NamedTuple):
    """What one attempt's script was found to name."""

    sources: Sources
    lookups: Lookups
    considered: str  # the names of the files that might have counted


class ScriptCache:
    """Tasks share an entry only if none of their numbers is part of a file's name, and every file is as it was."""

    def __init__(self) -> None:
        self._entries: dict[tuple[StageSetup, str], _Entry] = {}

    def find(self, work: Work) -> Sources | None:
        """Raises OSError if the filesystem fails."""
        text = _own_text(work)
        entry = self._entries.get((work.stage, _NUMBER.sub("0", text)))
        if entry is None or _has_a_number_of(text, entry.considered) or not entry.lookups.still_hold():
            return None
        return entry.sources

    def add(self, work: Work, sources: Sources, scan: Scan) -> None:
        spec, text = work.stage.spec, _own_text(work)
        considered = "\n".join(name_in(spec.folder, path) for path in scan.considered)
        has_other_values = work.extras.task_dir or work.extras.wrap or spec.body.has_own_job
        if has_other_values or _has_a_number_of(text, considered):
            return
        if len(self._entries) >= MOST_ENTRIES:
            self._entries.clear()
        self._entries[work.stage, _NUMBER.sub("0", text)] = _Entry(sources, scan.lookups, considered)


def _own_text(work: Work) -> str:
    """All that sets the task apart within its stage."""
    extras = work.extras
    if extras.literal and extras.run is not None:  # a command, which is given no parameters
        return extras.run
    return "\0".join([work.id, extras.run or "", *map("=".join, extras.params.items())])


def _has_a_number_of(text: str, names: str) -> bool:
    return bool(names) and any(number in names for number in _NUMBER.findall(text))
