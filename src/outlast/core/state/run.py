"""A run's state.

Facts hold decisions as well as observations, so a journal replays to the same state under any later policy.
Per-task state is kept in columns, indexed by task number; only tasks that run or have failed have an object.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterable
from itertools import chain, compress

from ...base.compact.idlist import IdList
from ...base.compact.paged import Paged
from ...base.compact.spans import ranges_of
from ...base.io.records import Json
from ...base.taskid import format_id
from ...protocol.causes import EndKind
from ...protocol.facts import AttemptFailed, RunEnded
from ...protocol.outcomes import Findings
from ...protocol.plan import INDEX, Filter, Plan, Stage, TaskDetails, Tasks, full_params
from ...protocol.provenance import Changes
from ...protocol.resources import Resources
from ...protocol.search import Goal
from ...protocol.steering import HoldChanged, RequestAnswered
from .measurements import goes_on_from, joined
from .node_history import NodeHistory
from .provenance import Provenance, Provenances, StageSettings, settings_of
from .records import (
    ACTIVE,
    RUNNING,
    SUCCEEDED,
    WAITING,
    AgentState,
    Assignment,
    FolderHost,
    JobState,
    RetryState,
    StageState,
    Unpublished,
)

RECENT_FAILURES, RECENT_ANSWERS = 5, 16
_NO_DETAILS: TaskDetails = {}


class RunState:
    """What the journal says, and only `apply` changes that.

    Beside it are what `Dependencies` works out (skipped tasks, `cut_off`, `hosts`), and the fields that `records`
    marks as never journalled.
    """

    def __init__(self) -> None:  # noqa: PLR0915 (a list of fields)
        self.plan = Plan("", [])
        self.stages: dict[str, StageState] = {}
        self.retired_stages: dict[str, StageState] = {}  # they have left the recipe, but may come back
        self.failing_stages: dict[StageState, None] = {}  # those with a failure that an outage could explain
        self.escalations = 0  # of any stage's sizes
        self._needing: tuple[Plan, dict[str, list[StageState]]] | None = None
        self.ids = IdList()
        self.stage_of: list[StageState] = []
        self.status = bytearray()
        self.membership = bytearray()
        self.attempts = array("I")
        # What its result or its progress was made from, how long that took, and whether it still holds.
        self.provenances = Provenances()
        self.made_from = array("I")  # a record's number
        self.ran_with = array("I")  # the digest of its details
        self.seconds = array("f")
        self.ended_in: dict[int, int] = {}  # the `sequence` at which a program's task last ended
        self.ran_params: dict[int, dict[str, str]] = {}  # where its row of a table has changed since
        self.stale: dict[int, Changes] = {}
        self.kept: dict[int, Changes] = {}  # the changes that the user has accepted
        self.rerun_for: dict[int, Changes] = {}  # why it was last started afresh
        self.old_folders: set[int] = set()  # tasks whose earlier folders go once they have succeeded again
        self.ran_on = array("I")  # where it succeeded, as a place in `finishers`
        self.finishers: list[AgentState] = []  # the agents that have had a success
        self.details: Paged[TaskDetails] = Paged()
        self.own_revisions: dict[int, int] = {}  # how often its details have changed since its first attempt
        self.metrics: Paged[Json] = Paged()
        self.measured: Paged[Json] = Paged()  # `Findings`, where there is more to know than the last attempt's metrics
        self.pruned_by: dict[int, Goal | None] = {}  # not those that only need a pruned task
        self.repeated: set[int] = set()  # trials that --redo has named. They are not pruned
        self.spent = {"cpu": 0.0, "gpu": 0.0}  # seconds, by the attempts that have ended
        self.is_over_budget = False  # never journalled
        self.seen_at = self.earlier_run_seen_at = 0.0  # when an attempt last began or ended
        self.last_measured = 0  # the task whose metrics came last
        self.generation: dict[int, int] = {}  # how often it was started afresh
        self.unpublished: dict[int, Unpublished] = {}
        self.output_bytes: dict[int, int] = {}
        self.outputs_seen: dict[int, int] = {}  # the time of change of each, as a coordinator saw it
        self.hosts: dict[int, str] = {}  # that `same_host` has chosen; `Dependencies` works these out
        self.folder_hosts: dict[int, list[FolderHost]] = {}  # of a task's failed attempts, the latest first
        self.assigned: dict[int, Assignment] = {}
        self.retry_states: dict[int, RetryState] = {}
        self.groups: dict[tuple[str, str], dict[int, AttemptFailed]] = {}  # failed tasks, by stage and fingerprint
        self.provisional_failures: dict[int, AttemptFailed] = {}  # those of them that are not final yet
        self.recent_failures: deque[AttemptFailed] = deque(maxlen=RECENT_FAILURES)
        self.agents: dict[str, AgentState] = {}  # ordered or up
        self.departed: dict[str, AgentState] = {}
        self.unconfirmed: dict[str, AgentState] = {}  # the departed that are not known to be dead
        self.jobs: dict[str, JobState] = {}
        self.node_history = NodeHistory()
        self.handouts = 0  # how often tasks have been handed out
        self.finished_at = 0  # that count when a run last got to its end, where it checks its merge targets
        self.sequence = 0  # goes up with each batch of results, and so tells their order
        self.notes: list[str] = []
        self.began: float = 0
        self.ending: RunEnded | None = None
        self.lease = self.first_lease = 0  # the latest, and the one under which the latest plan began
        self.lease_opened_at: float = 0
        self.fruitless_leases: tuple[float, ...] = ()  # the length of each that has ended since the last result
        self.is_closed = False  # the program that held the run open has added its last task
        self.withdrew = False  # `cancel --only` has taken tasks out of the latest run
        self.dropping = False  # some of its tasks have left the recipe, and may still finish
        self.cancelled: set[int] = set()  # the tasks that it has taken out
        self.edits = 0  # of the latest run, while it was live. It only tells readers that there has been another
        self.holds: list[HoldChanged] = []  # the last that matches a task decides
        self.priority: dict[int, int] = {}  # the level of each task that has been put forward
        self.priority_filters: dict[int, Filter] = {}  # by level
        self.answers: deque[RequestAnswered] = deque(maxlen=RECENT_ANSWERS)

    @property
    def is_open_ended(self) -> bool:
        """Whether a Python program has yet to say that it will add no more tasks."""
        return self.plan.held_open and not self.is_closed

    @property
    def clusters(self) -> frozenset[str | None]:
        """Where the scheduler has sent the jobs of the latest run, and those that are left of earlier ones."""
        held = {agent.job for agent in (*self.agents.values(), *self.unconfirmed.values())}
        jobs = (job for key, job in self.jobs.items() if key in held or job.order.at >= self.began)
        return frozenset(job.cluster for job in jobs if job.id)

    def every_stage(self) -> list[StageState]:
        return [*self.stages.values(), *self.retired_stages.values()]

    def users_of_merge(self, stage: StageState) -> list[str]:
        """The stages below it that have run since its targets were last checked. They may have edited those."""
        since, below = max(stage.merged_at, self.finished_at), dict[StageState, None]()
        pending = [
            each
            for each in self.needing(stage)
            if any(need.stage == stage.spec.name and not need.same for need in each.spec.needs)
        ]
        while pending:
            if (each := pending.pop()) not in below:
                below[each] = None
                pending += self.needing(each)
        return [each.spec.name for each in below if each.last_handout > since]

    def needing(self, stage: StageState) -> list[StageState]:
        """The stages that name it in their `needs`, retired ones included."""
        if self._needing is None or self._needing[0] is not self.plan:
            by_name: dict[str, list[StageState]] = {}
            for below in self.every_stage():
                for name in dict.fromkeys(need.stage for need in below.spec.needs):
                    by_name.setdefault(name, []).append(below)
            self._needing = self.plan, by_name
        return self._needing[1].get(stage.spec.name, [])

    def is_current(self, stage: StageState) -> bool:
        return self.stages.get(stage.spec.name) is stage

    def agent(self, name: str) -> AgentState:
        return self.agents.get(name) or self.departed[name]

    def agents_by_job(self) -> dict[str, list[AgentState]]:
        """Those that are ordered or up."""
        jobs: dict[str, list[AgentState]] = {}
        for agent in self.agents.values():
            jobs.setdefault(agent.job, []).append(agent)
        return jobs

    def agent_reserved_for(self, task: int) -> AgentState | None:
        """The only one that may have its next attempt, since that keeps its job."""
        retry_state = self.retry_states.get(task)
        return self.agents.get(retry_state.keeps_job_of or "") if retry_state else None

    def finisher(self, task: int) -> AgentState:
        """The agent on which a task has succeeded."""
        return self.finishers[self.ran_on[task]]

    def awaits_outputs(self, stage: StageState) -> bool:
        """Whether some output of a stage that it needs is not under its final name yet."""
        if not stage.spec.needs:
            return False
        needed = {need.stage for need in stage.spec.needs}
        if any(self._is_exporting(self.stages[name]) for name in needed - {stage.spec.shards_from}):
            return True
        return any(self.stage_of[task].spec.name in needed for task in self.unpublished)

    def _is_exporting(self, stage: StageState) -> bool:
        if not (stage.unexported and stage.has_exports and stage.listed) or stage.error:
            return False
        return any(self.status[task] == SUCCEEDED and self.membership[task] for task in stage.unexported)

    def details_of(self, task: int) -> TaskDetails:
        return self.details.get(task) or _NO_DETAILS

    def tasks_of(self, stage: StageState) -> Tasks:
        return ((self.ids[task], self.details.get(task)) for task in stage.members)

    def params(self, task: int) -> dict[str, str]:
        return full_params(self.ids[task], self.details.get(task))

    def values(self, task: int, keys: tuple[str, ...]) -> tuple[str | None, ...]:
        return tuple(map(self.params(task).get, keys))

    def lacks_values(self, task: int) -> bool:
        """Whether it is a trial that has yet to be sampled."""
        return self.stage_of[task].spec.search is not None and "sampled" not in self.details_of(task)

    def findings_of(self, task: int) -> Findings:
        """Its metrics and curves, from the attempts that have ended."""
        return (
            Findings.from_json(self.measured[task]) if task in self.measured else Findings(self.metrics.get(task) or {})
        )

    def metrics_of(self, task: int) -> Json:
        """Those of `findings_of`, quickly enough for millions."""
        return self.findings_of(task).metrics if task in self.measured else self.metrics.get(task) or {}

    def with_earlier_metrics(self, task: int, latest: Findings) -> Findings:
        """Those of its latest attempt, joined to those of the attempts that it carries on from."""
        earlier = self.findings_of(task) if task in self.measured else Findings()
        has_files = self.has_task_dir(task) and not (earlier.left_nothing or latest.is_afresh)
        goes_on = self.spec(task).checkpoint or (has_files and goes_on_from(latest, earlier.first_steps))
        return joined(earlier if goes_on else Findings(), latest)

    def retries(self, task: int) -> int:
        return self.details_of(task).get("retries", self.stage_of[task].spec.retries)

    def may_fail(self, task: int) -> bool:
        return self.details_of(task).get("allow_failure", self.stage_of[task].spec.allow_failure)

    def may_run(self, task: int) -> bool:
        stage = self.stage_of[task]
        return self.membership[task] == ACTIVE and not stage.halted and not stage.cut_off

    def is_cancelled(self, task: int) -> bool:
        """Whether it counts as waiting only since the user has stopped it, or the whole run."""
        if self.status[task] != WAITING:
            return False
        if self.membership[task] == ACTIVE:
            return self.ending is not None and self.ending.kind is EndKind.CANCELLED
        return task in self.cancelled

    def has_task_dir(self, task: int) -> bool:
        return self.details_of(task).get("task_dir", self.stage_of[task].spec.task_dir)

    def own_size(self, task: int) -> Resources | None:
        """What it asks for in place of its stage's `resources`."""
        size = self.details_of(task).get("resources")
        own = None if size is None else Resources.from_json(size)
        if task in self.retry_states and self.retry_states[task].needs_own_gpu:
            asked = own or self.stage_of[task].spec.resources
            own = asked._replace(gpus=1) if asked.shares_a_gpu else own
        if task in self.hosts:
            return (own or self.stage_of[task].spec.resources)._replace(host=self.hosts[task])
        return own

    def size(self, task: int) -> Resources:
        """What the task's next attempt gets, after its own and its stage's escalations."""
        return self.stage_of[task].size_for(self.own_size(task))

    def revision(self, task: int) -> int:
        """Two attempts of a task have the same number only if they were given the same spec."""
        return self.stage_of[task].revision + self.own_revisions.get(task, 0)

    def spec(self, task: int) -> Stage:
        """The spec that its next attempt is given."""
        stage, details = self.stage_of[task], self.details_of(task)
        if "spec" in details:
            return stage.variant(details["spec"])
        return stage.former[details["revision"]] if "revision" in details else stage.spec

    def code(self, task: int) -> str:
        """The version that its next attempt runs: the digest of its frozen code, or else the git commit."""
        return self.spec(task).code or self.plan.request.get("commit") or ""

    def settings(self, task: int) -> StageSettings:
        """Those of its next attempt."""
        stage, spec = self.stage_of[task], self.spec(task)
        return stage.settings if spec is stage.spec else settings_of(spec, self.plan)

    def has_result(self, task: int) -> bool:
        """A trial that was pruned has its metrics for one."""
        return self.status[task] == SUCCEEDED or (task in self.pruned_by and bool(self.made_from[task]))

    def has_progress(self, task: int) -> bool:
        """Whether an attempt that did not succeed may have saved something that the next one finds."""
        return bool(self.made_from[task]) and not self.has_result(task) and self.carries_on(task)

    def carries_on(self, task: int) -> bool:
        """Whether an attempt finds what those before it have saved: in the task's folder, or under its job's id."""
        return self.has_task_dir(task) or (task in self.retry_states and self.retry_states[task].script_goes_on)

    def has_work(self, task: int) -> bool:
        """Whether it has anything that could be stale."""
        return self.has_known_work(task) or self.may_have_array_files(task)

    def has_known_work(self, task: int) -> bool:
        """A result, progress, or an attempt that is under way."""
        return self.status[task] in (SUCCEEDED, RUNNING) or self.has_progress(task) or self.has_result(task)

    def may_have_array_files(self, task: int) -> bool:
        """An element of a batch script's array may leave files under the array's id, even when it fails."""
        return bool(self.made_from[task]) and self.stage_of[task].spec.body.is_an_array

    def array_name(self, task: int) -> str:
        """Each combination of a batch script's other parameters is an array of its own."""
        others = {name: value for name, value in self.params(task).items() if name != INDEX}
        return format_id(self.stage_of[task].spec.name, others)

    def array_submission(self, task: int) -> int:
        submissions = self.stage_of[task].submissions
        if not submissions:
            return 0
        return max(submissions.get(self.array_name(task), 0), submissions.get(self.ids[task], 0))

    def tasks_with_work(self, stage: StageState) -> list[int]:
        """Those that have left the recipe too."""
        recorded = (compress(span, self.made_from[span.start : span.stop]) for span in ranges_of(stage.known))
        tasks = list(filter(self.has_work, chain.from_iterable(recorded)))
        if stage.counts[RUNNING]:
            tasks += (task for task in self.assigned if self.stage_of[task] is stage and not self.made_from[task])
        return tasks

    def records_of(self, task: int) -> list[tuple[Provenance, int]]:
        """What its work is made from, each with the digest of its details."""
        records, running = [], self.assigned.get(task)
        if self.has_result(task) or self.has_progress(task) or (self.may_have_array_files(task) and not running):
            records.append((self.provenances[self.made_from[task]], self.ran_with[task]))
        if running:
            environment = self.jobs[running.agents[0].job].environment
            records.append((Provenance(running.settings, environment, tuple(running.manifests)), running.digest))
        return records

    def stale_results(self, tasks: Iterable[int] | None = None) -> list[int]:
        """The successes that are counted, and marked as stale: all of them, or those among these tasks."""
        marked = self.stale if tasks is None or not self.stale else filter(self.stale.__contains__, tasks)
        counted = (task for task in marked if self.membership[task] and task not in self.stage_of[task].dropped)
        return [task for task in counted if self.status[task] == SUCCEEDED]

    def set_status(self, task: int, status: int) -> None:
        if self.membership[task]:
            counts = self.stage_of[task].counts
            counts[self.status[task]] -= 1
            counts[status] += 1
        self.status[task] = status
