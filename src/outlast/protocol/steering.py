"""The facts that come of steering a live run. They are facts like those in `facts`, whose union lists them."""

from ..base.structs import struct
from .codec import Record
from .plan import Filter, Plan

Spans = list[int]
DIR_FLAG = "\0"  # in an answer: where a command that it suggests may need --dir


@struct
class PlanRevised(Record):
    """The live `run` goes on by this plan, which has every stage of the last. What is known of the nodes is kept."""

    TAG = "replanned"

    plan: Plan


@struct
class StageReopened(Record):
    """A late stage is to be listed again, once its needs are met. Until then it keeps its members."""

    TAG = "reopened"

    stage: str


@struct
class StageFixed(Record):
    """It may have been fixed, so it is no longer paused, and its failures so far are no sign of an outage."""

    TAG = "mended"

    stage: str


@struct
class TasksDropped(Record):
    """All of the stage's members that have left the recipe. They may still finish."""

    TAG = "dropped"

    stage: str
    tasks: Spans


@struct
class TasksUnlisted(Record):
    """These dropped tasks will not succeed, and are no longer counted."""

    TAG = "unlisted"

    stage: str
    tasks: Spans


@struct
class AttemptsInvalidated(Record):
    """These run to their end. Then their tasks run again, since their results would no longer hold."""

    TAG = "outdated"

    tasks: Spans


@struct
class HoldChanged(Record):
    """The tasks that match are held or released, whatever was said of them before."""

    TAG = "held"

    only: Filter
    is_held: bool


@struct
class TasksPrioritized(Record):
    """They go before all of a lower level. `only` is what chose them, and also chooses among tasks listed later."""

    TAG = "prioritized"

    tasks: Spans
    level: int
    only: Filter


@struct
class AgentResized(Record):
    """An agent has this many CPUs from now on."""

    TAG = "resized"

    agent: str
    cpus: int


@struct
class RequestAnswered(Record):
    """What came of a user's request. A refused one has changed nothing."""

    TAG = "answered"

    id: str
    lines: list[str]
    is_refused: bool = False
