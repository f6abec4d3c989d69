"""Looking less often the longer nothing has happened, which is what a shared filesystem needs of us."""

from __future__ import annotations

USUAL_PAUSE, FOR_A_WHILE = 0.2, 10.0  # the longest at first, so that short tasks lose no time to a late look
# A pause is this share of the quiet so far, which is the most that a late look can add to whatever ends the quiet.
WHEN_NOTHING_WAITS, WHEN_WORK_WAITS = 0.2, 0.05


class Backoff:
    """Says when the next look is due. Times are on a steady clock."""

    def __init__(self, now: float, least: float, most: float) -> None:
        self._least, self._most = least, most
        self._stirred_at = self.due = now

    def stir(self, now: float) -> None:
        """Something has happened, so more may."""
        self._stirred_at, self.due = now, min(self.due, now + self._least)

    def quiet_for(self, now: float) -> float:
        return now - self._stirred_at

    def pause(self, now: float, share: float) -> float:
        quiet = self.quiet_for(now)
        return max(self._least, min(quiet * share, self._most, USUAL_PAUSE if quiet < FOR_A_WHILE else self._most))

    def looked(self, now: float, share: float = WHEN_NOTHING_WAITS) -> None:
        self.due = now + self.pause(now, share)
