"""When attempts' sources are read. What takes long is done on a thread, so that it holds up no other attempt."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...provenance.files import name_in
from ...provenance.inputs import MissingInputError
from ...provenance.lookups import Lookups
from ...provenance.scan import Scan
from ..attempts.attempt import Attempt
from ..attempts.sources import Sources, WriteCounts
from ..launch.environment import Environment
from ..launch.work import StageSetup, Work

MOST_ENTRIES = 256
_NUMBER = re.compile(r"(?<![\w$])\d+")

if TYPE_CHECKING:
    from concurrent.futures import Future

MOST_SECONDS_ON_THE_LOOP = 0.005  # a thread would cost a short task more than reading its few files does


class SourceReader:
    """`wake` is called, from any thread, when there is something to collect."""

    def __init__(self, environment: Environment, wake: Callable[[], None]) -> None:
        self._environment, self._wake = environment, wake
        self._counts, self._cache = WriteCounts(), ScriptCache()
        self._first_checks: dict[Attempt, Future[None]] = {}
        self._rechecks: dict[Attempt, Future[None]] = {}

    def begin(self, attempt: Attempt) -> bool:
        """Whether the attempt may start now. Otherwise `collect` returns it later."""
        if not attempt.has_sources:
            return True
        sources = attempt.sources = Sources(attempt.work, self._environment.place_of, self._counts)
        if not attempt.spec.inputs and (attempt.is_warm or self._read_at_once(attempt.work, sources)):
            return True

        def read() -> None:
            if not attempt.is_warm:  # a warm worker has run its `setup`
                sources.read_script(self._environment.site_setup)
            sources.read_inputs()

        attempt.is_slow_to_read = True
        self._first_checks[attempt] = self._in_background(read)
        return False

    def collect(self) -> list[Attempt]:
        """The attempts whose sources have been read since the last call, but for those that were stopped meanwhile."""
        if not self._first_checks:
            return []
        done = [attempt for attempt, look in self._first_checks.items() if look.done() or attempt.ended_at is not None]
        for attempt in done:
            look = self._first_checks.pop(attempt)
            if attempt.ended_at is None:
                try:
                    look.result()
                except (OSError, ValueError, MissingInputError) as error:
                    attempt.cannot_start = error
        return [attempt for attempt in done if attempt.ended_at is None]

    def awaits_recheck(self, attempt: Attempt) -> bool:
        """For one that has ended. A filesystem that fails here leaves the record as it was taken."""
        sources = attempt.sources
        if sources is None or attempt.was_checked_again or not (sources.has_files and attempt.has_started):
            return False
        if not attempt.is_slow_to_read:
            attempt.was_checked_again = True
            with contextlib.suppress(OSError):
                sources.look_again()
            return False
        if attempt not in self._rechecks:
            self._rechecks[attempt] = self._in_background(sources.look_again)
        attempt.was_checked_again = self._rechecks[attempt].done()
        return not attempt.was_checked_again

    def forget(self, attempt: Attempt) -> None:
        self._rechecks.pop(attempt, None)

    def _read_at_once(self, work: Work, sources: Sources) -> bool:
        """False if that would be slow."""
        try:
            if earlier := self._cache.find(work):
                sources.copy_script_of(earlier)
            else:
                scan = sources.read_script(self._environment.site_setup, time.monotonic() + MOST_SECONDS_ON_THE_LOOP)
                self._cache.add(work, sources, scan)
        except OSError:  # TimeoutError is one. Any other is met again on the thread
            return False
        return True

    def _in_background(self, work: Callable[[], None]) -> Future[None]:
        from ...base.background import Workers  # slow to load, and most agents never need it

        look = Workers().start(work)
        look.add_done_callback(lambda _: self._wake())
        return look


class _Entry(NamedTuple):
    """What one attempt's script was found to name."""

    sources: Sources
    lookups: Lookups
    considered: str  # the names of the files that might have counted


class ScriptCache:
    """Spares short tasks the reading of their script, where they differ from an earlier one only in numbers.

    None of those numbers may be part of a file's name, and every file must be as it was.
    """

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
