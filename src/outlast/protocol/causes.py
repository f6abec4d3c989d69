"""The codes that say why something ended, and what is to follow."""

from .codec import Code


class Cause(Code):
    """Why an attempt did not succeed. These words are public; docs/reference/failures.md explains each."""

    ERROR = "error"
    BAD_OUTPUT = "bad_output"
    TIMEOUT = "timeout"
    OOM = "oom"
    HANG = "hang"
    TRANSIENT = "transient"
    NODE_FAULT = "node_fault"
    NODE_LOST = "node_lost"
    PREEMPTED = "preempted"
    NOT_STARTED = "not_started"
    CANCELLED = "cancelled"
    PRUNED = "pruned"

    @property
    def was_asked_for(self) -> bool:
        """Then nothing went wrong."""
        return self in (Cause.CANCELLED, Cause.PRUNED)


class Reason(Code):
    """A finer reason than the cause, where some decision turns on it."""

    CRASHED = "crashed"  # the agent met a bug
    IDLE = "idle"  # the agent ended itself, having been forgotten
    FOLDER_UNSEEN = "folder_unseen"  # a job failed without a word, as it does on a node that lacks the run folder
    DISK_FULL = "disk_full"  # a task's log says that some disk is
    ALLOCATION_ENDED = "allocation_ended"  # at its time limit, so nobody took it away
    UNHEARD = "unheard"  # none of a task's processes handles its checkpoint's signal
    INPUT_CHANGED = "input_changed"  # since it was split, which is no fault of the node or the site
    SHARED_GPU_FULL = "shared_gpu_full"  # it had a part of a GPU, so its neighbours may have taken the memory
    REQUEUED = "requeued"  # its job is to start again under the same id
    RESUBMITTED = "resubmitted"  # a batch script has submitted itself again
    ENDED_ITSELF = "ended_itself"  # a batch script has cancelled its job, or asked for what cannot be honoured
    SERVICE_LOST = "service_lost"  # it had been ready, and then died or stopped answering
    CANNOT_LOAD = "cannot_load"  # its service or its `chat` could not start, and so would not for the tasks like it
    SUSPECT_ROWS = "suspect_rows"  # all of a `map` is done but these, which another attempt must try too


class Doubt(Code):
    """What is worth a warning about a success."""

    MANY_FILES = "many_files"
    ODD_METRIC = "odd_metric"
    UNREAD_METRICS = "unread_metrics"
    OTHER_JOB = "other_job"  # that a batch script has submitted
    WHOLE_ARRAY = "whole_array"  # that a batch script has asked Slurm about


class Hint(Code):
    """What a line in a log says about trying again."""

    EITHER = "either"  # code or node can cause it, so try once elsewhere
    FINAL = "final"
    FLAKY = "flaky"  # the stage's `flaky` names it
    SLOW = "slow"  # the same, but its tries are counted for each error by itself


class Budget(Code):
    """The recipe's key that pays for another attempt."""

    RETRIES = "retries"
    INFRA_RETRIES = "infra_retries"
    MAX_RESUMES = "max_resumes"


class StopKind(Code):
    """Why an attempt is being stopped. The last three are for the other ranks of a task on several nodes."""

    CANCEL = "cancel"  # a success that is already on its way still counts
    PRUNE = "prune"  # the same, and otherwise the task is not run again
    VOID = "void"  # no success counts
    PEER_FAILED = "peer_failed"
    PEER_WARNED = "peer_warned"
    PEER_DONE = "peer_done"


class NodeState(Code):
    """A node's health. `core.faults.node_health` has the transitions."""

    HEALTHY = "healthy"
    PROBATION = "probation"  # its failures succeeded elsewhere, and whether it still fails is yet to be seen
    SUSPECT = "paused"  # it waits while its failures are tried on other nodes
    UNHEALTHY = "unhealthy"  # it has failed a health check, and waits to pass one
    QUARANTINED = "set_aside"

    @property
    def takes_work(self) -> bool:
        return self in (NodeState.HEALTHY, NodeState.PROBATION)

    @property
    def is_paused(self) -> bool:
        return self in (NodeState.SUSPECT, NodeState.UNHEALTHY)


class HealthCheck(Code):
    """What found a node unhealthy, or warned of it."""

    SITE = "site"
    NVIDIA_SMI = "nvidia-smi"
    DCGM = "dcgm"
    DRILL = "drill"
    START = "start"  # an agent ended before it could speak
    DISK = "disk"  # the agent cannot write its own files
    UNKILLABLE = "unkillable"  # a process that cannot be killed holds the GPU


class EndKind(Code):
    """Why a run ended."""

    DONE = "done"  # nothing was left that could run
    CANCELLED = "cancelled"
    REFUSED = "refused"  # by the site, or for bad input
    STOPPED = "stopped"  # by trouble that running again may get past


class FaultKind(Code):
    """What a drill can inject."""

    KILL_TASK = "kill-task"
    HANG_TASK = "hang-task"
    KILL_AGENT = "kill-agent"
    KILL_COORDINATOR = "kill-coordinator"
    LOSE_NODE = "lose-node"
    BAD_NODE = "bad-node"
    PREEMPT = "preempt"
    DCGM = "dcgm"
    COMMAND = "command"
