"""The index of attempts: for each task, the attempts that have ended."""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass, fields

from ..base.compact.paged import Paged
from ..protocol.causes import Cause
from ..protocol.facts import AttemptFailed, RankLog
from ..protocol.outcomes import Findings, LogPlace
from ..protocol.resources import Resources
from .unpickling import load_records

_NO_FINDINGS = Findings()


@dataclass(slots=True)
class AttemptRecord:
    """One attempt, running or ended, as commands and reports show it."""

    task: int
    number: int
    agent: str
    node: str
    session: int
    size: Resources
    revision: int  # of its task's spec
    gpus: dict[str, list[str]] | None  # by agent
    started: float
    generation: int  # how often its task had been started afresh
    code: str  # the digest of its frozen code, or else the git commit
    script: str
    values: dict[str, str] | None  # of a trial
    wall: float | None = None  # None while it runs
    cpu: float | None = None
    peak_mb: int | None = None
    exit_code: int | None = None
    log: LogPlace | None = None
    ranks: list[RankLog] | None = None
    findings: Findings | None = None
    result: str = ""  # of a Python call that succeeded
    failure: AttemptFailed | None = None  # with its evidence, and the decision on it
    is_refunded: bool = False  # its node, or one of its GPUs, was found to be at fault
    is_excused: bool = False  # it failed of an outage

    def __reduce__(self) -> tuple[object, ...]:
        """As a row, which takes a third of the time of a field at a time."""
        return AttemptRecord, _as_row(self)

    @property
    def cause(self) -> Cause | None:
        if self.failure is None:
            return None
        if self.is_excused and self.failure.evidence.is_blamable:
            return Cause.TRANSIENT
        return Cause.NODE_FAULT if self.is_refunded else self.failure.outcome.cause

    @property
    def why(self) -> str | None:
        return self.failure.outcome.diagnosis.why if self.failure else None

    @property
    def tail(self) -> list[str]:
        return self.failure.outcome.tail if self.failure else []

    @property
    def is_to_resume(self) -> bool:
        return self.failure is not None and self.failure.outcome.diagnosis.resume

    @property
    def found(self) -> Findings:
        return self.findings or _NO_FINDINGS

    @property
    def ended(self) -> float | None:
        return None if self.wall is None else self.started + self.wall

    @property
    def succeeded(self) -> bool:
        return self.wall is not None and self.failure is None


_as_row = operator.attrgetter(*(field.name for field in fields(AttemptRecord)))


class AttemptIndex(Paged[list[AttemptRecord]]):
    """The pages that a snapshot holds are left there until they are asked for. It is pickled without any."""

    def __init__(self) -> None:
        super().__init__()
        self.stored: Callable[[int], bytes] = _nothing

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_pages": {}, "stored": None}

    def chunks(self, page: int) -> bytes:
        return self.stored(page) + super().chunks(page)

    def _encode(self, pairs: list[tuple[int, list[AttemptRecord]]]) -> bytes:
        return pickle.dumps(pairs)

    def _decode(self, chunk: bytes) -> list[tuple[int, list[AttemptRecord]]]:
        pairs: list[tuple[int, list[AttemptRecord]]] = load_records(io.BytesIO(chunk))
        return pairs


def _nothing(_page: int) -> bytes:
    return b""
