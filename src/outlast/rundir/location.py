"""Telling a run folder that was moved or deleted from one whose filesystem is away."""

from __future__ import annotations

import errno
import os

from ..base.clock import SYSTEM_CLOCK, Clock
from ..base.errors import OutlastError
from .folder import RunFolder

MISSING_SECONDS = 2.0  # after which it is not about to be put back
SURE_FOR = 0.1  # since no new run can take its place more quickly


class Whereabouts:
    """Made while the folder is there."""

    def __init__(self, path: str, run_id: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._path, self._id, self._clock = path, run_id, clock
        self._device = os.stat(path).st_dev
        self._missing_since: float | None = None
        self._is_gone = False

    def is_gone(self) -> bool:
        """Raises OSError while there is no telling. Another run in its place counts as gone at once."""
        if self._is_gone:
            return True
        missing_since, self._missing_since = self._missing_since, None
        try:
            self._is_gone = RunFolder.open(self._path).id != self._id
        except OutlastError:
            if _device_of_nearest(self._path) != self._device:
                raise OSError(errno.ENOTCONN, "its filesystem is not mounted") from None
            self._missing_since = missing_since or self._clock.monotonic()
            self._is_gone = self._clock.monotonic() - self._missing_since > MISSING_SECONDS
            if not self._is_gone:
                raise OSError(errno.ESTALE, "it is not there") from None
        return self._is_gone


def _device_of_nearest(path: str) -> int:
    """Of the path, or of the first folder above it that is there."""
    while True:
        try:
            return os.stat(path).st_dev
        except (FileNotFoundError, NotADirectoryError):
            path = os.path.dirname(path)
