"""Everything that can happen to a run, as the engine is told of it. Stages and agents go by name."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.structs import struct
from ..protocol.backend import Observation
from ..protocol.causes import EndKind
from ..protocol.messages import FromAgent
from ..protocol.plan import Filter, Plan, Stage, TaskDetails
from ..protocol.provenance import ChangedTasks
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


# Stages and tasks


@struct(frozen=True)
class Reconcile:
    """Compare this with what the run holds, and follow it."""

    proposal: Proposal


@struct(frozen=True)
class PassOverStage:
    """`--only` wants nothing of a late stage."""

    stage: str


@struct(frozen=True)
class OldFoldersGone:
    """The task folders that these tasks' successes have replaced have been removed."""

    tasks: list[int]


@struct(frozen=True)
class FailStage:
    """A stage could not be listed or merged."""

    stage: str
    why: str
    bad_input: bool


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


@struct(frozen=True)
class CloseAdding:
    """The program that holds the run open has added its last task."""


@struct(frozen=True)
class MergeChanged:
    """A stage's merge has been made, or has been found missing or changed."""

    stage: str
    exists: bool
    versions: dict[str, str]  # of its targets, where they are new
    notes: list[str]
    editors: tuple[str, ...] = ()  # later stages, of which one has changed a target


@struct(frozen=True)
class OutputsFound:
    """These tasks' outputs have been seen whole, each with its time of change."""

    outputs: dict[int, int]


@struct(frozen=True)
class OutputLost:
    """A success's output never came into view."""

    task: int
    is_repeated: bool


@struct(frozen=True)
class Published:
    """These tasks' outputs have been moved to their final names."""

    tasks: list[int]


# Steering. Each is answered, under the id of its request.


@struct(frozen=True)
class EditPlan:
    """Go on by this plan, which has been listed as far as its files can be read yet."""

    request: str
    proposal: Proposal


@struct(frozen=True)
class RefuseRequest:
    """It could not be carried out."""

    request: str
    problems: list[str]


@struct(frozen=True)
class Hold:
    """Start none of these tasks; or, without `is_held`, carry on with them."""

    request: str
    only: Filter
    is_held: bool


@struct(frozen=True)
class Prioritize:
    """Start these tasks next, with what they need."""

    request: str
    only: Filter


# Nodes and agents


@struct(frozen=True)
class AvoidNode:
    """The user, or with `is_recalled` an earlier run, quarantined this node."""

    node: str
    why: str
    is_recalled: bool = False


@struct(frozen=True)
class ForgiveNode:
    """Use a node again. This is also the user's word that nothing of ours still runs there."""

    node: str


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
    | Reconcile
    | PassOverStage
    | OldFoldersGone
    | FailStage
    | ReviseStage
    | AddTasks
    | CancelTasks
    | CloseAdding
    | MergeChanged
    | OutputsFound
    | OutputLost
    | Published
    | EditPlan
    | RefuseRequest
    | Hold
    | Prioritize
    | AvoidNode
    | ForgiveNode
    | Heard
    | MailChecked
    | Observed
)
