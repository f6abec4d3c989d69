"""The kinds of task. A stage's `body` is one of these, and holds what only that kind has.

The core asks a body about its traits, and never about its kind. The agent starts each kind in its own way.
"""

import re
from dataclasses import field
from typing import ClassVar, NamedTuple, Optional, Union

from ..base.io.records import Json
from ..base.structs import struct
from ..base.taskid import variables_in
from .codec import Decoder, Record


class _Traits(Record):
    """What the rest of outlast must know of a kind of task."""

    has_own_job: ClassVar[bool] = False  # it says itself what job it needs, and has all of that job
    uses_worker: ClassVar[bool] = False  # a Python worker makes its attempts

    @property
    def change_label(self) -> str:
        """What the user is told has changed, when its `result_inputs` have."""
        return "the script"

    @property
    def keeps_workers(self) -> bool:
        """Whether one worker makes attempt after attempt."""
        return self.uses_worker

    @property
    def job_options(self) -> list[str]:
        """For the scheduler, beside the site's."""
        return []

    @property
    def may_be_requeued(self) -> bool:
        """Whether its job can start again under the same id."""
        return False

    @property
    def may_be_in_an_array(self) -> bool:
        """Whether its job may be an element of one."""
        return True

    @property
    def is_an_array(self) -> bool:
        """Whether its tasks are the elements of the user's own job arrays."""
        return False

    def result_inputs(self, run: str) -> object:
        """All of it that results depend on, given the stage's `run`."""
        return run


@struct
class Script(_Traits):
    """The stage's `run`, for bash."""

    TAG = "script"
    is_generated: bool = False  # by an importer, which has put in ${OUTLAST_TASK_DIR} without knowing the quoting


class WarningSignal(NamedTuple):
    """A batch script's --signal."""

    number: int
    lead: int  # seconds before the time limit
    is_for_the_shell: bool  # or else for its steps


@struct
class BatchScript(_Traits):
    """The stage's `run` is a script for sbatch. The patterns for files are sbatch's."""

    TAG = "sbatch"
    has_own_job = True
    args: list[str]
    options: list[str]  # that go to sbatch as they are
    variables: dict[str, str]  # that Slurm would set, and sets otherwise in a job of ours
    stand_ins: dict[str, str]  # for more of them, where there is no Slurm
    output: str
    error: str  # empty if it goes with the output
    input: str
    appends: bool
    path: str = ""  # of the file that it was read from
    warning: Optional[WarningSignal] = None
    requeues: bool = True  # False with --no-requeue
    in_a_recipe: bool = False  # so its parameters become variables

    @property
    def may_be_requeued(self) -> bool:
        return self.requeues

    @property
    def may_be_in_an_array(self) -> bool:
        """One element has the id of the whole array, which only an array's script can be expected to allow for."""
        return self.is_an_array

    @property
    def is_an_array(self) -> bool:
        return "SLURM_ARRAY_TASK_COUNT" in self.variables

    @property
    def job_options(self) -> list[str]:
        return self.options

    def result_inputs(self, run: str) -> object:
        """#SBATCH lines are left out, since they give a size, except where the script can see what they say."""
        named = set(variables_in(run))
        exports = [option for option in self.options if option.startswith("--export=") and option.count("=") > 1]
        array = {name: value for name, value in self.variables.items() if "_ARRAY_" in name and name in named}
        inputs = [re.sub(r"(?m)^#SBATCH.*\n", "", run), exports, array, self.input]
        return [*inputs, self.args] if self.in_a_recipe else inputs  # otherwise they are in its tasks' ids


@struct
class Chat(Record):
    """A `map`'s `chat`. docs/reference/keys.md explains its keys."""

    prompt: str
    into: str
    system: Optional[str] = None
    schema: Optional[Json] = None
    params: Json = field(default_factory=dict)
    url: Optional[str] = None
    model: Optional[str] = None


@struct
class Map(_Traits):
    """A function over each shard's rows: the stage's `map`."""

    TAG = "map"
    uses_worker = True
    call: str  # empty with `chat`
    batch: int
    max_rejects: int
    concurrency: int = 1
    timeout: Optional[float] = None
    chat: Optional[Chat] = None

    @property
    def change_label(self) -> str:
        return "the `map`'s `chat`" if self.chat else "the `map`'s `call`"

    @property
    def has_a_window(self) -> bool:
        """Whether its calls are made side by side, or could be."""
        return self.concurrency > 1 or self.chat is not None

    def result_inputs(self, run: str) -> object:
        return self.chat.to_json() if self.chat else self.call


@struct
class Calls(_Traits):
    """The calls of an `Executor`."""

    TAG = "calls"
    uses_worker = True
    worker: list[str]  # the command that starts one
    reuse: bool
    is_kept: bool = False  # its folder outlasts the program, so its results may be asked for again

    @property
    def keeps_workers(self) -> bool:
        return self.reuse


Body = Union[Script, BatchScript, Map, Calls]
decode_body: Decoder[Body] = Decoder(Body)
