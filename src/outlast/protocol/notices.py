"""What `notify` sends. A notice is kept in the run folder until a receipt lies beside it."""

from dataclasses import field
from typing import Optional

from ..base.process.procs import Identity
from ..base.structs import struct
from .codec import Code, Record
from .plan import Notify
from .summary import Summary

RECEIPT = ".receipt"
SENDING_SECONDS = 60.0  # that a command or a service is given


class Occasion(Code):
    """What a notice is about. These words are public."""

    END = "end"
    STUCK = "stuck"
    FIRST_FAILURE = "first_failure"


@struct
class Notice(Record):
    """All that its sender needs, which may outlive the coordinator."""

    key: str  # its file's name. It begins with the session
    occasion: Occasion
    detail: str
    summary: Summary
    listeners: list[Notify]
    run_folder: str
    sender: Optional[Identity] = None
    at: float = 0


@struct
class Receipt(Record):
    """Every listener has been tried."""

    troubles: list[str] = field(default_factory=list)
