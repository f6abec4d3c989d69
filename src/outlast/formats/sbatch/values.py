"""The values of --array, --signal and --begin. Each reader raises ValueError with the rest of a sentence."""

from __future__ import annotations

import re
import signal
from datetime import datetime, timedelta
from typing import NamedTuple

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_TIME_OF_DAY = re.compile(rf"(\d\d?):(\d\d)(?::(\d\d))?\s*(am|pm)?|({'|'.join(_HOURS)})")
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")
_USUAL_LEAD, _LONGEST_LEAD = 60, 65535
_NO_TIME = "is not a time. Write it like 16:00, now+2hours or 2030-01-20T12:30"


class Array(NamedTuple):
    """Such as 0-15:4%2."""

    spans: list[range]
    limit: int | None  # on how many run at once

    @property
    def size(self) -> int:
        """At most, since spans may overlap."""
        return sum(map(len, self.spans))

    @property
    def indices(self) -> list[int]:
        return sorted({index for span in self.spans for index in span})


class Signal(NamedTuple):
    """Such as B:USR1@90."""

    number: int
    lead: int  # seconds before the time limit
    is_for_the_shell: bool  # or else for the job's steps
    may_overlap_a_reservation: bool


def read_array(text: str) -> Array:
    ranges, _, limit = text.partition("%")
    parts = [
        re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", part) for part in ranges.strip("[]").split(",")
    ]
    spans = [range(int(each[1]), int(each[2] or each[1]) + 1, int(each[3] or 1) or -1) for each in parts if each]
    if len(spans) < len(parts) or not all(spans) or not re.fullmatch(r"\d{0,10}", limit):
        raise ValueError("is not an array. Write it like 0-15, 1,3,5 or 0-15:4%2")
    return Array(spans, int(limit or 0) or None)


def read_signal(text: str) -> Signal:
    found = re.fullmatch(r"(?:([RB]{1,2}):)?(?:SIG)?(\w{1,10})(?:@(\d{1,5}))?", text.upper(), re.ASCII)
    flags, name, lead = found.groups("") if found else ("", "", "")
    number = int(name) if name.isdigit() else getattr(signal.Signals, f"SIG{name}", 0)
    if not 0 < number < signal.NSIG or int(lead or 0) > _LONGEST_LEAD:
        raise ValueError("is not a signal and a number of seconds. Write it like B:USR1@90")
    return Signal(int(number), int(lead or _USUAL_LEAD), "B" in flags, "R" in flags)


def read_begin(text: str, now: float) -> float:
    """In seconds since the epoch. A time of day that has passed means tomorrow's."""
    text, present = text.strip().lower(), datetime.fromtimestamp(now)
    if found := re.fullmatch(rf"now(?:([+-]\d{{1,9}})\s*(?:({'|'.join(_SECONDS)})s?)?)?", text):
        return now + int(found[1] or 0) * _SECONDS[found[2] or "second"]
    clock = _TIME_OF_DAY.search(text)
    day = _TIME_OF_DAY.sub("", text, 1).strip().removesuffix("t").strip("- ")
    if not (clock or day):
        raise ValueError(_NO_TIME)
    begin = _date(day, present) + (_since_midnight(clock) if clock else timedelta())
    if not day and begin < present:
        begin += timedelta(days=1)
    return begin.timestamp()


def _since_midnight(clock: re.Match[str]) -> timedelta:
    if clock[5]:
        return timedelta(hours=_HOURS[clock[5]])
    hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
    if clock[4]:
        hour = hour % 12 + (12 if clock[4] == "pm" else 0)
    try:
        return datetime.min.replace(hour=hour, minute=minute, second=second) - datetime.min
    except ValueError:
        raise ValueError(_NO_TIME) from None


def _date(text: str, present: datetime) -> datetime:
    """Its midnight. One without a year is the next such."""
    today = present.replace(hour=0, minute=0, second=0, microsecond=0)
    if text in ("", "today", "tomorrow"):
        return today + timedelta(days=text == "tomorrow")
    if found := re.fullmatch(r"(\d\d)[/.]?(\d\d)", text):
        has_passed = (int(found[1]), int(found[2])) < (today.month, today.day)
        text = f"{today.year + has_passed}-{found[1]}-{found[2]}"
    for form in _DATES:
        try:
            return datetime.strptime(text, form)
        except ValueError:
            continue
    raise ValueError(_NO_TIME)
