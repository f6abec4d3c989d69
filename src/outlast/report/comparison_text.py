"""What has changed between two runs, in sentences."""

from __future__ import annotations

from typing import NamedTuple

from ..base.text import duration, number, shorten
from .comparison import Changes, Shift

MOST_NAMED = 5
NOTHING_CHANGED = "No new failure, and nothing fixed, flaky, slower, better or worse."


class Section(NamedTuple):
    """One kind of change."""

    title: str
    entries: list[tuple[str, str]]  # a task's id, and what there is to add


def sections(changes: Changes) -> list[Section]:
    """The worst news first."""
    every = [
        Section("New failures", _named(changes.new_failures)),
        Section("Fixed", _named(changes.fixed)),
        Section("Flaky", _named(changes.flaky)),
        Section(
            "Slower",
            [(each.id, f"{duration(each.before or 0)} to {duration(each.now or 0)}") for each in changes.slower],
        ),
        Section("Worse", list(map(_shifted, changes.worse))),
        Section("Better", list(map(_shifted, changes.better))),
        Section("Only in this run", _named(changes.added)),
        Section("Only in the other", _named(changes.removed)),
    ]
    return [section for section in every if section.entries]


def changes_lines(changes: Changes, name: str) -> list[str]:
    found = sections(changes)
    lines = [f"Against {name}:", *([] if found else [f"  {NOTHING_CHANGED}"])]
    for title, entries in found:
        lines.append(f"  {title} ({len(entries):,}):")
        lines += (f"    {shorten(task_id, 100)}  {remark}".rstrip() for task_id, remark in entries[:MOST_NAMED])
        if more := len(entries[MOST_NAMED:]):
            lines.append(f"    and {more:,} more, in --json")
    return [*lines, ""]


def _named(ids: list[str]) -> list[tuple[str, str]]:
    return [(task_id, "") for task_id in ids]


def _shifted(shift: Shift) -> tuple[str, str]:
    before, now = ("not finite" if each is None else number(each) for each in (shift.before, shift.now))
    if before == now:
        before, now = repr(shift.before), repr(shift.now)
    return shift.id, f"{shift.metric} {before} to {now}"
