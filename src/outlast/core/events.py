"""Everything that can happen to a run, as the engine is told of it. Stages and agents go by name."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.structs import struct
from ..protocol import facts
from ..protocol.backend import Observation
from ..protocol.causes import EndKind
from ..protocol.messages import FromAgent
from ..protocol.plan import Plan, Stage, TaskDetails
from ..protocol.provenance import ChangedTasks
from ..protocol.requests import ForgiveRequest, HoldRequest, PrioritizeRequest
from ..protocol.search import Answer
from ..protocol.steering import RequestAnswered
from .reconcile.proposal import Proposal

# The run


@struct(frozen=True)
class Begin:
    """A `run` brings a new plan."""

    plan: Plan


@struct(frozen=True)
class TakeCharge:
    """A coordinator's first event: it inherits whatever agents and jobs the journal shows."""


@struct(frozen=True)
class Tick:
    """Time has passed: hand out what can start or, once the run has ended, shut it down."""


@struct(frozen=True)
class Provision:
    """Order the agents that the work calls for, and dismiss those that it does not."""


@struct(frozen=True)
class Finish:
    """No task can run, and none will be listed or added."""


@struct(frozen=True)
class End:
    """End the run now, unless it has ended. With `hurry`, agents are not waited for."""

    kind: EndKind
    message: str = ""
    hurry: bool = False


@struct(frozen=True)
class Record:
    """Something has been done or found outside the core. It needs no decision, and only goes into the journal."""

    fact: (
        facts.StagePassedOver
        | facts.StageFailed
        | facts.StageMerged
        | facts.ExportsNamed
        | facts.ShardExported
        | facts.ExportsRemoved
        | facts.OutputsSeen
        | facts.OutputsPublished
        | facts.OldFoldersRemoved
        | facts.AddingClosed
        | RequestAnswered
    )
    notes: Sequence[str] = ()  # for the user


# Stages and tasks


@struct(frozen=True)
class Reconcile:
    """Compare this with what the run holds, and follow it."""

    proposal: Proposal


@struct(frozen=True)
class ReviseStage:
    """A new spec for the attempts that are assigned from now on. Its tasks stay as listed, and its `needs` must too."""

    spec: Stage


@struct(frozen=True)
class AddTasks:
    """More tasks for a listed stage. One that is known takes these details, and if it failed, a fresh budget."""

    stage: str
    tasks: dict[str, TaskDetails]
    like: str = ""  # the stage whose spec it gets, if it is new
    changed: Sequence[ChangedTasks] = ()


@struct(frozen=True)
class CancelTasks:
    """Stop these tasks, and do not start them again in this run."""

    tasks: list[int]
    prunes: bool = False


@struct(frozen=True)
class SearchAnswered:
    """The sampler and the pruner have."""

    answer: Answer


@struct(frozen=True)
class SearchFailed:
    """They could not."""

    stage: str
    why: str


@struct(frozen=True)
class OutputLost:
    """A success's output never came into view."""

    task: int
    is_repeated: bool


# Steering. The user's other requests are events as they are.


@struct(frozen=True)
class EditPlan:
    """Go on by this plan, which has been listed as far as its files can be read yet."""

    request: str
    proposal: Proposal


# Nodes and agents


@struct(frozen=True)
class AvoidNode:
    """The user, or with `is_recalled` an earlier run, quarantined this node."""

    node: str
    why: str
    is_recalled: bool = False


@struct(frozen=True)
class Heard:
    """An agent's messages, which end at this offset of its outbox."""

    agent: str
    messages: list[FromAgent]
    offset: int


@struct(frozen=True)
class MailChecked:
    """The outbox of every agent that has started was read after this steady time."""

    since: float


@struct(frozen=True)
class Observed:
    """A backend's news. Outboxes were read after it was gathered, so an agent's last words come first."""

    observation: Observation


Event = (
    Begin
    | TakeCharge
    | Tick
    | Provision
    | Finish
    | End
    | Record
    | Reconcile
    | ReviseStage
    | AddTasks
    | CancelTasks
    | SearchAnswered
    | SearchFailed
    | OutputLost
    | EditPlan
    | HoldRequest
    | PrioritizeRequest
    | AvoidNode
    | ForgiveRequest
    | Heard
    | MailChecked
    | Observed
)
