"""One fault, injected into a fresh run of a recipe."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import time

from ..backends.gateway import Say
from ..base.errors import OutlastError, did_you_mean
from ..base.process import procs
from ..base.text import last_lines
from ..client import control
from ..client.launch import launch
from ..client.liveness import Liveness
from ..client.prepare import Prepared
from ..client.trial import redirect_targets
from ..core.state.records import FAILED, SUCCEEDED, WAITING
from ..protocol import facts
from ..protocol.causes import Budget, FaultKind, HealthCheck
from ..protocol.messages import InjectFault
from ..protocol.plan import Plan
from ..protocol.programs import MARK
from ..protocol.requests import ReviseRequest
from ..rundir.lease import LeaseState
from ..store import inbox
from ..store.attempts import AttemptRecord
from ..store.history import History
from .aim import Aim
from .faults import CAUSES, CLEARING, DrillFailed, DrillVerdict, Fault, Settings
from .injector import run_injector
from .waiting import LogWatch, wait_for

SETTLING_SECONDS = 3.0  # without --ready, a silent task counts as ready after this long
REACTION_SECONDS = 8.0  # for anything to act on a DCGM error once it has been noticed
UNDISTURBED_SECONDS = 2.0  # for which the task must run on under a new coordinator
_MOST_WATCHED = 50  # tasks whose logs are searched for --ready


def default_faults(prepared: Prepared) -> list[Fault]:
    has_spare_node = all(
        len(prepared.target.topology.eligible(stage, stage.resources)) > stage.resources.nodes
        for stage in prepared.plan.stages
    )
    return [Fault(kind.value, kind) for kind in CAUSES if kind is not FaultKind.BAD_NODE or has_spare_node]


class Drill:
    """Runs until the fault has been survived, or has not been, and then leaves nothing running."""

    def __init__(self, prepared: Prepared, fault: Fault, folder: str, settings: Settings, say: Say) -> None:
        self._topology, self._fault, self._settings = prepared.target.topology, fault, settings
        self._plan = _harmless(prepared.plan, os.path.abspath(folder))
        self._aim = Aim(fault, settings)
        pinned = dataclasses.replace(
            self._plan, stages=[self._aim.pinned(each, self._topology) for each in self._plan.stages]
        )
        self._is_pinned = pinned.stages != self._plan.stages
        self._session = control.Session(folder, pinned.to_json(), say, code=prepared.code)
        self._liveness = Liveness(self._session.folder)
        self._history = History(self._session.folder)
        self._dcgm_pattern = re.escape(fault.dcgm.message) if fault.dcgm else None
        self._watches: dict[int, LogWatch] = {}
        self._first_seen: dict[tuple[int, int], float] = {}
        self._verdict = DrillVerdict(fault.name, dir=self._session.folder.path)

    def run(self, is_first: bool) -> DrillVerdict:
        """Raises OutlastError if the site refuses the first drill's work. Later, an earlier fault may be the cause."""
        verdict = self._verdict
        try:
            self._session.start()
            self._carry_out()
            verdict.passed = True
        except DrillFailed as failure:
            verdict.why, verdict.evidence = str(failure), failure.evidence
        except OutlastError as error:
            ending = self._history.state.ending
            if is_first and not (ending and ending.unusable_nodes):
                raise
            verdict.why, verdict.evidence = "the workload could not be run", str(error).splitlines()
            if "dcgmi health" in str(error):
                verdict.evidence.append(CLEARING)
        finally:
            left = self._clear_up()
        if left:
            verdict.fail_for_leftovers(left)
        return verdict

    def _carry_out(self) -> None:
        verdict, timeout = self._verdict, self._settings.timeout
        ready = f"output matching /{self._settings.ready}/" if self._settings.ready else "a task to be running"
        victim = wait_for(ready, self._find_ready, timeout, self._any_output)
        self._check_that_it_applies(victim)
        self._unpin()
        watch, first_milestone = self._read(victim.task), len(self._history.milestones)
        watch.forget()
        first_note, began = len(self._history.health_notes), time.monotonic()
        self._inject(victim, first_milestone)
        verdict.injected = True
        wait_for(
            "the fault to be detected", lambda: self._detect(victim, first_milestone, first_note), timeout, watch.tail
        )
        verdict.detected, verdict.detect_seconds = True, round(time.monotonic() - began, 1)
        if self._fault.kind is FaultKind.DCGM and not self._was_acted_on(victim):
            verdict.recovered, verdict.why = None, "it was noticed, and the task ran on"
            return
        if self._fault.stops_the_task:
            self._check_diagnosis(victim)
            self._read(victim.task, up_to=victim.number).forget()  # only the next attempt's output counts
        wait_for(self._recovery_text(), lambda: self._has_recovered(victim), timeout, watch.tail)
        verdict.recovered, verdict.recover_seconds = True, round(time.monotonic() - began, 1)

    def _refresh(self) -> bool:
        """Whether the run is still live."""
        summary = self._liveness.summary()
        self._history.refresh()
        if not self._verdict.injected:
            control.raise_if_refused(summary)
        if self._liveness.lease_state() is LeaseState.VACANT and self._plan.site.is_remote:
            launch(self._session.folder.path, self._liveness.lease, None)  # there, the next `run` is what reattaches
            return True
        return summary.is_live

    def _read(self, task: int, up_to: int | None = None) -> LogWatch:
        patterns = (self._settings.ready, self._settings.expect, self._dcgm_pattern)
        watch = self._watches.setdefault(task, LogWatch(patterns))
        for attempt in self._history.attempts(task):
            if up_to and attempt.number > up_to:
                continue
            for log in self._history.logs(attempt):
                watch.read(f"{attempt.number} {log.node}", log.chunks)
        return watch

    def _any_output(self) -> list[str]:
        waits = [f"The run waits for {why}." for why in self._liveness.summary().waiting_for]
        return waits + next((watch.tail() for watch in reversed(self._watches.values()) if watch.has_output), [])

    def _is_ready(self, attempt: AttemptRecord, watch: LogWatch) -> bool:
        if self._settings.ready:
            return self._settings.ready in watch.seen
        seen_at = self._first_seen.setdefault((attempt.task, attempt.number), time.monotonic())
        return watch.has_output or attempt.succeeded or time.monotonic() - seen_at > SETTLING_SECONDS

    def _find_ready(self) -> AttemptRecord | None:
        if not self._refresh():
            failures = [
                line for group in self._liveness.summary().failures for line in [group.why, *(group.tail or ())]
            ]
            raise DrillFailed("the workload ended before it was ready for a fault", failures or self._any_output())
        state = self._history.state
        running = [
            attempt for task in state.assigned for attempt in self._history.attempts(task)[-1:] if attempt.wall is None
        ]
        targets = [attempt for attempt in running if self._aim.spot_in(state, attempt.task)]
        has_more_to_start = len(running) < len(state.assigned) or any(
            stage.counts[WAITING] or (stage.wanted and not stage.listed) for stage in state.stages.values()
        )
        if running and not targets and not has_more_to_start:
            raise DrillFailed(self._aim.why_it_misses(state))
        return next((each for each in targets[:_MOST_WATCHED] if self._is_ready(each, self._read(each.task))), None)

    def _unpin(self) -> None:
        """So that the workload may recover elsewhere."""
        if self._is_pinned:
            path = inbox.send(self._session.folder, ReviseRequest(self._plan.session, self._plan.stages))
            wait_for(
                "the run to answer", lambda: not (self._refresh() and os.path.exists(path)), self._settings.timeout
            )

    def _check_that_it_applies(self, victim: AttemptRecord) -> None:
        stage = self._history.state.stage_of[victim.task].spec
        size = victim.size._replace(host=None) if self._is_pinned else victim.size
        if self._fault.kind is FaultKind.HANG_TASK and not stage.stall:
            raise DrillFailed(f"a hang would go unnoticed. Add `stall: 10m` to the stage at {stage.at()}")
        if self._fault.kind is FaultKind.BAD_NODE and len(self._topology.eligible(stage, size)) <= size.nodes:
            raise DrillFailed("this site has no other node to move to. Drill on one that has")

    def _inject(self, victim: AttemptRecord, first_milestone: int) -> None:
        fault, run_state = self._fault, self._history.state
        if not (spot := victim.task in run_state.assigned and self._aim.spot_in(run_state, victim.task)):
            raise DrillFailed("the task ended before the fault could be injected. Give it more to do")
        agent = spot.agent
        if fault.kind is FaultKind.COMMAND:
            run_injector(fault.command, agent.node, self._settings.timeout)
            return
        field, value = (fault.dcgm.field, fault.dcgm.value) if fault.dcgm else (0, 0)
        path = inbox.send(self._session.folder, InjectFault(fault.kind, agent.id, victim.task, field, value, spot.gpu))
        wait_for("the fault to be injected", lambda: self._is_injected(path, first_milestone), self._settings.timeout)

    def _is_injected(self, request: str, first_milestone: int) -> bool:
        is_live = self._refresh()
        if self._fault.kind is FaultKind.KILL_COORDINATOR:
            return not os.path.exists(request)
        reports = [
            each.report for each in self._history.milestones[first_milestone:] if isinstance(each, facts.FaultInjected)
        ]
        if not reports and not is_live:
            raise DrillFailed("the workload ended before the fault could be injected. Give it more to do")
        if reports and reports[0].error:
            raise DrillFailed(f"the injection failed: {reports[0].error}")
        return bool(reports)

    def _ended(self, victim: AttemptRecord) -> AttemptRecord | None:
        attempts = self._history.attempts(victim.task)
        return next((each for each in attempts if each.number == victim.number and each.wall is not None), None)

    def _detect(self, victim: AttemptRecord, first_milestone: int, first_note: int) -> bool:
        is_live, ended = self._refresh(), self._ended(victim)
        if self._fault.kind is FaultKind.KILL_COORDINATOR:
            was_taken_over = any(
                isinstance(each, facts.LeaseOpened) for each in self._history.milestones[first_milestone:]
            )
            if not is_live and not was_taken_over:
                raise DrillFailed("nothing took over from the coordinator", self._liveness.summary().problems)
            return was_taken_over
        if self._fault.kind is FaultKind.DCGM:
            said = [note.text for note in self._history.health_notes[first_note:] if note.check is HealthCheck.DCGM]
            if self._dcgm_pattern in self._read(victim.task, up_to=victim.number).seen or said:
                self._verdict.evidence = said or ["The job's log has the expected message."]
                return True
        if (ended and ended.succeeded) or (not is_live and not ended):
            raise DrillFailed("the task ended before the fault was detected", self._read(victim.task).tail())
        return ended is not None

    def _was_acted_on(self, victim: AttemptRecord) -> bool:
        deadline = time.monotonic() + REACTION_SECONDS
        while self._refresh() and not self._ended(victim) and time.monotonic() < deadline:
            time.sleep(0.1)
        return bool((ended := self._ended(victim)) and ended.cause)

    def _check_diagnosis(self, victim: AttemptRecord) -> None:
        ended = self._ended(victim)
        assert ended is not None and ended.failure is not None
        decision = ended.failure.decision
        self._verdict.cause, stage = ended.cause, self._history.state.stage_of[victim.task].spec
        evidence = [ended.why or "", *ended.tail[-5:]]
        if ended.cause not in self._fault.causes:
            self._verdict.detected = False
            raise DrillFailed(f"it was taken for {ended.cause}, not {' or '.join(self._fault.causes)}", evidence)
        if not decision.again:
            budget = decision.budget or Budget.RETRIES
            raise DrillFailed(
                f"it is not tried again. Add `{budget}: {getattr(stage, budget, 0) + 1}` to the stage at {stage.at()}",
                evidence,
            )

    def _recovery_text(self) -> str:
        ready, expect = self._settings.ready, self._settings.expect
        wanted = [f"/{pattern}/" for pattern in (ready, expect) if pattern]
        if not self._fault.stops_the_task:
            return "the task to carry on under the new coordinator"
        return "the task to run again" + (f" and print {' and '.join(wanted)}" if wanted else "")

    def _has_recovered(self, victim: AttemptRecord) -> bool:
        is_live, run_state, watch = self._refresh(), self._history.state, self._read(victim.task)
        last, expect = self._history.attempts(victim.task)[-1], self._settings.expect
        if not self._fault.stops_the_task:  # it was never stopped, so it has nothing to resume from
            if last.number != victim.number or last.cause:
                raise DrillFailed("the task was disturbed, though only its coordinator died", watch.tail())
            return last.succeeded or (is_live and time.time() - self._history.milestones[-1].at > UNDISTURBED_SECONDS)
        is_a_live_retry = last.number > victim.number and last.cause is None
        if is_a_live_retry and self._is_ready(last, watch) and (not expect or expect in watch.seen):
            return True
        if run_state.status[victim.task] == SUCCEEDED:
            missing = expect if expect and expect not in watch.seen else self._settings.ready
            hint = "; it seems to have started over, so check that it loads its checkpoint" if missing == expect else ""
            raise DrillFailed(f"the task ran again and ended without printing /{missing}/{hint}", self._opening(last))
        if run_state.status[victim.task] == FAILED or not is_live:
            why = [last.why or "", *watch.tail(), *self._liveness.summary().problems]
            raise DrillFailed("the task did not survive", why)
        return False

    def _opening(self, attempt: AttemptRecord) -> list[str]:
        start = next(self._history.logs(attempt)[0].chunks(), b"")[:2000]
        return [f"Attempt {attempt.number} began:", *last_lines(start, 1000)[:5]]

    def _clear_up(self) -> str | None:
        """Cancel, and say what is left."""
        run = self._session.folder
        summary = control.stop(run)
        if summary.unconfirmed:
            return f"not everything is known to be gone: {summary.notes[-1]}"
        if left := procs.marked(MARK, f"{run.id}/"):
            return f"processes were left behind: {', '.join(str(process.pid) for process in left)}"
        return None


def _harmless(plan: Plan, folder: str) -> Plan:
    """The plan, made harmless: its merges go into the drill's own folder."""
    plan = copy.deepcopy(plan)
    plan.session, plan.drill, plan.keep_going = os.urandom(8).hex(), True, True
    for stage in plan.stages:
        redirect_targets(stage, folder)
    return plan


def check_applicable(prepared: Prepared, faults: list[Fault], node: str | None) -> None:
    known = prepared.target.topology.node_names
    if node and known and node not in known:
        raise OutlastError(f'--node: the site has no node "{node}". {did_you_mean(node, known)}')
    has_gpus = any(stage.resources.gpus or stage.sizing or stage.tasks for stage in prepared.plan.stages)
    if not has_gpus and any(fault.kind is FaultKind.DCGM for fault in faults):
        raise OutlastError("--fault dcgm: no stage asks for a GPU, and a drill touches only a task's own. Set `gpus`.")
