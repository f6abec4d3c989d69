"""A batch script's job as the script sees it, and what the script has done to it."""

import os
from dataclasses import field
from typing import Optional, Union

from .....base.io import records
from .....base.structs import struct
from .....protocol.causes import Doubt
from .....protocol.codec import Code, Decoder, Record

NEXT_JOB = "999999999"  # the id that a script is told when it submits itself again. No job of Slurm's has it


class Condition(Code):
    """How a job must end for the one that depends on it to start."""

    ANY = "afterany"
    OK = "afterok"
    NOT_OK = "afternotok"


@struct
class Requeued(Record):
    """The script has requeued its job."""

    TAG = "requeued"


@struct
class Resubmitted(Record):
    """The script has submitted itself again."""

    TAG = "resubmitted"

    condition: Condition
    not_before: float = 0  # by this node's clock


@struct
class NextJobCancelled(Record):
    """The script has cancelled what it had submitted of itself."""

    TAG = "next_cancelled"


@struct
class ArrayCancelled(Record):
    """As `messages.CancelArray`."""

    TAG = "array_cancelled"

    spans: Optional[list[list[int]]]
    waiting: bool
    running: bool


@struct
class MustEnd(Record):
    """The script has cancelled its job, or has asked for what cannot be honoured."""

    TAG = "must_end"

    why: str


@struct
class Doubtful(Record):
    """The script has done something that the user should hear of."""

    TAG = "doubtful"

    doubt: Doubt
    about: str


@struct
class JobWasEnding(Record):
    """When the script ended, Slurm had already ended its job."""

    TAG = "job_ending"

    is_requeued: bool


@struct
class SubmittedAnother(Record):
    """The script has submitted some other job, through our wrapper."""

    TAG = "submitted"

    id: str


Event = Union[
    SubmittedAnother, Requeued, Resubmitted, NextJobCancelled, ArrayCancelled, MustEnd, Doubtful, JobWasEnding
]
decode_event: Decoder[Event] = Decoder(Event)


@struct
class Resubmission(Record):
    """What a script that submits itself again passes on. It is kept out of the journal, since it may hold a token."""

    args: list[str]
    variables: dict[str, str]  # that differ from those of the task's first job
    options: dict[str, str] = field(default_factory=dict)  # those of sbatch that name its files, folder and job
    unset: list[str] = field(default_factory=list)


@struct
class ScriptJob(Record):
    """All that the runner and the wrappers know. It is written to a file in the attempt's own `folder`."""

    folder: str
    id: str  # its $SLURM_JOB_ID
    slurm_id: str  # which names this job alone, to Slurm's commands. Empty where there is no Slurm
    restarts: int  # as Slurm counts them
    array_id: str  # empty unless it is an array's script
    index: str
    name: str
    path: str  # of the user's file
    workdir: str
    has_chdir: bool
    exports_all: bool
    input: str
    output: str
    error: str
    appends: bool
    requeues: bool
    checksums: dict[str, int]  # of its variables, but for what earlier jobs of it have passed on
    resubmission: str = ""  # the file for that
    options: dict[str, str] = field(default_factory=dict)  # that earlier jobs of it have passed on
    job_options: list[str] = field(default_factory=list)  # that its job was submitted with

    @classmethod
    def load(cls, folder: str) -> "ScriptJob":
        return cls.from_json(records.decode(records.read_file(os.path.join(folder, "job")).rstrip(b"\n")))

    def save(self) -> None:
        records.replace_file(os.path.join(self.folder, "job"), records.encode(self.to_json()), 0o600)

    @property
    def copy(self) -> str:
        """Of the script. That is what runs, as under sbatch."""
        return os.path.join(self.folder, "slurm_script")

    @property
    def events(self) -> str:
        return os.path.join(self.folder, "events")

    @property
    def wrappers(self) -> str:
        return os.path.join(self.folder, "bin")

    @property
    def own_names(self) -> list[str]:
        """The ids by which the script may name its job."""
        return [self.id, f"{self.array_id}_{self.index}"] if self.array_id else [self.id]

    def tell(self, event: Event) -> None:
        records.append_to(self.events, records.encode(event.to_json()))

    def other_jobs(self) -> list[str]:
        events = map(decode_event, records.Tail(self.events).read_all())
        return [each.id for each in events if isinstance(each, SubmittedAnother)]

    def has_next_job(self) -> bool:
        events = map(decode_event, records.Tail(self.events).read_all())
        changes = [each for each in events if isinstance(each, (Resubmitted, NextJobCancelled))]
        return bool(changes) and isinstance(changes[-1], Resubmitted)
