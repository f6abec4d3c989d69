"""Waiting ever longer: between tries that fail, and between polls that find nothing."""

from __future__ import annotations

USUAL_PAUSE, FOR_A_WHILE = 0.2, 10.0  # the longest at first, so that short tasks lose no time to a late poll
# A pause is this share of the quiet so far, which is the most that a late poll can add to whatever ends the quiet.
WHEN_NOTHING_WAITS, WHEN_WORK_WAITS = 0.2, 0.05
_DOUBLINGS = 30  # more than any caller needs, and few enough not to overflow


def exponential(first: float, tries: int, most: float) -> float:
    """`first` seconds, doubled for each try so far."""
    return min(first * 2.0 ** min(tries, _DOUBLINGS), most)


class Backoff:
    """Says when the next poll is due: the later, the longer nothing has happened. Times are on a steady clock."""

    def __init__(self, now: float, least: float, most: float) -> None:
        self._least, self._most = least, most
        self._reset_at = self.due = now

    def reset(self, now: float) -> None:
        """Something has happened, so more may."""
        self._reset_at, self.due = now, min(self.due, now + self._least)

    def quiet_for(self, now: float) -> float:
        return now - self._reset_at

    def pause(self, now: float, share: float) -> float:
        quiet = self.quiet_for(now)
        return max(self._least, min(quiet * share, self._most, USUAL_PAUSE if quiet < FOR_A_WHILE else self._most))

    def polled(self, now: float, share: float = WHEN_NOTHING_WAITS) -> None:
        self.due = now + self.pause(now, share)
