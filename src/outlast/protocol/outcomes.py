"""How an attempt ended on one node, as its agent reports it."""

from dataclasses import field
from typing import Any, ClassVar, NamedTuple, Optional

from ..base.io.records import Json
from ..base.metrics import Curve
from ..base.structs import struct
from .causes import Cause, Hint, Reason
from .codec import Record

OWN_FILE = -1  # in place of an offset into the packed log


class LogPlace(NamedTuple):
    """Where in its agent's folder an attempt's output is."""

    offset: int
    length: int


@struct
class Findings(Record):
    """What an attempt reported and left, beyond time and memory. Most have none."""

    STORED_AS: ClassVar = {"output_bytes": "bytes"}

    metrics: Json = field(default_factory=dict)
    gpu_util: Optional[float] = None
    gpu_mem: Optional[float] = None
    gpu_idle: float = 0  # seconds for which it held its GPUs and did not use them, as a mean over those
    output: Optional[str] = None  # the name to publish its $OUTLAST_OUTPUT under
    output_bytes: int = 0
    doubts: dict[str, str] = field(default_factory=dict)  # by `Doubt`: the file or the metric that it is about
    kept: dict[str, list[str]] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    first_steps: dict[str, float] = field(default_factory=dict)  # the first `step` and `epoch` that it reported
    diverged_at: Optional[float] = None  # while it runs: the step at which its watched metric was last, and not finite
    rejects: int = 0  # the rows that a `map` has rejected
    rejects_bytes: int = 0
    service: str = ""  # the name of its service's log
    overlap: float = 0  # seconds in which it shared its CPUs and GPUs with an earlier shard
    manifests: list[str] = field(default_factory=list)  # the ids of those that say what it was made from
    written: list[str] = field(default_factory=list)  # files that it wrote, and that would otherwise count as settings
    is_afresh: bool = False  # it took nothing from its task's folder
    left_nothing: bool = False  # it failed, and that folder is empty
    # Format 1 had these in place of manifests.
    programs: str = ""
    inputs: Optional[str] = None


class Success(NamedTuple):
    """An attempt that succeeded. It is stored as a list, since there are millions."""

    task: int
    attempt: int
    started: float
    wall: float
    cpu: float
    peak_mb: Optional[int]
    log_offset: int
    log_length: int
    findings: Optional[Findings] = None
    result: str = ""  # a Python call's value, pickled and in base64, unless it is large and so its output

    @property
    def log(self) -> LogPlace:
        return LogPlace(self.log_offset, self.log_length)

    def to_json(self) -> tuple[Any, ...]:
        if self.findings is None:
            return self if self.result else self[:-2]
        row = (*self[:-2], self.findings.to_json(), self.result)
        return row if self.result else row[:-1]

    @classmethod
    def from_json(cls, row: list[Any]) -> "Success":
        success = cls(*row)
        return success if success.findings is None else success._replace(findings=Findings.from_json(row[8]))


@struct
class Diagnosis(Record):
    """Why an attempt ended, with the evidence. Without a cause, it succeeded."""

    cause: Optional[Cause]
    why: str = ""
    reason: Optional[Reason] = None
    line: str = ""  # of its log
    hint: Optional[Hint] = None
    resume: bool = False  # it was asked to save its state, or never said that it was done
    whole_allocation: bool = False  # it had nearly all of one to itself, and that was not enough
    saved: Optional[str] = None  # if it is to resume since its allocation ended: a digest of its task folder
    processes: list[str] = field(default_factory=list)  # as they stood when it hung
    suspects: list[int] = field(default_factory=list)  # with `Reason.SUSPECT_ROWS`: their places in the shard
    begins_in: float = 0  # seconds, with `Reason.RESUBMITTED`


@struct
class Outcome(Record):
    """One node's part in an attempt that failed, or that spans several nodes."""

    STORED_AS: ClassVar = {"exit_code": "exit", "peak_mb": "peak", "success": "row", "printed_done": "done"}
    INLINED: ClassVar = ("diagnosis", "findings")

    diagnosis: Diagnosis
    exit_code: Optional[int]  # None if no process of it was seen to end
    started: float
    wall: float
    cpu: Optional[float] = None
    peak_mb: Optional[int] = None
    log: Optional[LogPlace] = None
    tail: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    success: Optional[Success] = None  # what to record, should the attempt as a whole succeed
    printed_done: bool = False  # its checkpoint's `done` line
    raised: str = ""  # a Python call's exception, pickled and in base64

    @property
    def cause(self) -> Optional[Cause]:
        return self.diagnosis.cause
