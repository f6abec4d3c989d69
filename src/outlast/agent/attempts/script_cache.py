"""Spares short tasks the reading of their script, where they differ from an earlier one only in numbers."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...base.io.file_jobs import Note
from ...provenance.files import name_in
from ...provenance.lookups import Lookups
from ..launch.work import NO_EXTRAS, StageSetup, Work
from .sources import Sources

MOST_ENTRIES = 256
_NUMBER = re.compile(r"(?<![\w$])\d+")


class _Entry(NamedTuple):
    """What one attempt's script was found to name."""

    sources: Sources
    lookups: Lookups
    considered: str  # the names of the files that might have counted


class ScriptCache:
    """None of those numbers may be part of a file's name, and every file must be as it was."""

    def __init__(self) -> None:
        self._entries: dict[tuple[StageSetup, str], _Entry] = {}

    def read_script(self, work: Work, sources: Sources, site_setup: str, note: Note) -> None:
        """Into `sources`. Raises OSError if the filesystem fails."""
        spec, text, key = work.stage.spec, _own_text(work), (work.stage, f"{site_setup}\0{without_numbers(work)}")
        entry = self._entries.get(key)
        if entry and not _has_a_number_of(text, entry.considered) and entry.lookups.still_hold(note):
            sources.copy_script_of(entry.sources)
            return
        scan = sources.read_script(site_setup, note)
        considered = "\n".join(name_in(spec.folder, path) for path in scan.considered)
        has_other_values = work.extras.task_dir or work.extras.wrap or spec.body.has_own_job
        if not (has_other_values or _has_a_number_of(text, considered)):
            if len(self._entries) >= MOST_ENTRIES:
                self._entries.clear()
            self._entries[key] = _Entry(sources, scan.lookups, considered)


def without_numbers(work: Work) -> str:
    """Equal for the tasks of a stage that differ only in numbers."""
    return _NUMBER.sub("0", _own_text(work))


def _own_text(work: Work) -> str:
    """All that sets the task apart within its stage."""
    extras = work.extras
    if extras is NO_EXTRAS:
        return work.id
    if extras.literal and extras.run is not None:  # a command, which is given no parameters
        return extras.run
    return "\0".join([work.id, extras.run or "", *map("=".join, extras.params.items())])


def _has_a_number_of(text: str, names: str) -> bool:
    return bool(names) and any(number in names for number in _NUMBER.findall(text))
