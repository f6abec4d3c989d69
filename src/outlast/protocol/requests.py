"""What commands and Python programs ask of a live coordinator, from any host.

A request that names a `session` is for that `run` alone, and is dropped by any other.
"""

from dataclasses import field
from typing import Optional, Union

from ..base.structs import struct
from .codec import Decoder, Record
from .messages import InjectFault
from .plan import Filter, Plan, Stage, TaskDetails
from .provenance import ChangedTasks


@struct
class CancelRequest(Record):
    """Stop the run, or with `only` some tasks. It holds for a run begun by this lease, or for the session `of`."""

    TAG = "cancel"

    only: Optional[Filter]
    lease: int
    of: Optional[str] = None
    session: Optional[str] = None


@struct
class AddRequest(Record):
    """More tasks for a run that is held open, by id. An id may name another stage, which is then made like `stage`."""

    TAG = "add"

    session: str
    stage: str
    tasks: dict[str, TaskDetails]
    changed: list[ChangedTasks] = field(default_factory=list)  # those that the run knows, and whose files have changed


@struct
class WithdrawRequest(Record):
    """Cancel tasks that were added, by id."""

    TAG = "withdraw"

    session: str
    stage: str
    ids: list[str]
    prunes: bool = False  # they then count as pruned, and not as unfinished


@struct
class KeepOpenRequest(Record):
    """The program that holds the run open is still there."""

    TAG = "hold"

    session: str


@struct
class CloseRequest(Record):
    """That program has added its last task."""

    TAG = "close"

    session: str


@struct
class ReviseRequest(Record):
    """Have these stages' next attempts follow a new spec."""

    TAG = "revise"

    session: str
    stages: list[Stage]


@struct
class EditRequest(Record):
    """`--now`: go on by this plan. The answer to this request, and to the next two, has the same `id`."""

    TAG = "edit"

    session: str
    id: str
    plan: Plan


@struct
class HoldRequest(Record):
    """Start none of these tasks; or, without `is_held`, carry on with them."""

    TAG = "pause"

    session: str
    id: str
    only: Filter
    is_held: bool


@struct
class PrioritizeRequest(Record):
    """Start these tasks next, with what they need."""

    TAG = "prioritize"

    session: str
    id: str
    only: Filter


@struct
class AvoidRequest(Record):
    """Quarantine a node."""

    TAG = "avoid"

    node: str
    why: str


@struct
class ForgiveRequest(Record):
    """Use a node again. This is also the user's word that nothing of ours still runs there."""

    TAG = "forgive"

    node: str


SteeringRequest = Union[EditRequest, HoldRequest, PrioritizeRequest]
Request = Union[
    SteeringRequest,
    CancelRequest,
    AddRequest,
    WithdrawRequest,
    KeepOpenRequest,
    CloseRequest,
    ReviseRequest,
    AvoidRequest,
    ForgiveRequest,
    InjectFault,
]

decode_request: Decoder[Request] = Decoder(Request)
