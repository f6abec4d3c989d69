"""Records what the sampler and the pruner answer, and halts a stage that has no metric to go by."""

from __future__ import annotations

from ...base.text import plural
from ...protocol import facts
from ...protocol.causes import StopKind
from ...protocol.plan import Need
from ...protocol.search import Answer, Best
from ..decisions import Recorder, SendTasks
from ..execution.attempts import Attempts
from ..graph import best
from ..graph.dependencies import Changes, Dependencies
from ..state.records import PRUNED, RUNNING, SUCCEEDED, WAITING, StageState

SUCCESSES_WITHOUT_THE_METRIC = 3  # one alone may have had values that its script declines


class Trials:
    """A trial keeps its room from its assignment on, so it starts as soon as it has its values."""

    def __init__(self, out: Recorder, attempts: Attempts) -> None:
        self._out, self._state, self._attempts = out, out.state, attempts

    def take(self, answer: Answer) -> None:
        """The run has moved on while it was worked out, so some of it may no longer apply."""
        state = self._state
        for task, values in answer.sampled.items():
            if (assignment := state.assigned.get(task)) and assignment.awaits_values:
                self._out.record(facts.TrialSampled(task, values))
                self._out.issue(SendTasks(list(assignment.agents), [task]))
        for task, attempt in answer.hopeless:
            if (assignment := state.assigned.get(task)) and state.attempts[task] == attempt and not assignment.stop:
                self._attempts.stop(task, StopKind.PRUNE)

    def take_back_unsampled(self, stage: StageState | None = None) -> None:
        state = self._state
        unsampled = (task for task, each in state.assigned.items() if each.awaits_values)
        self._attempts.take_back([task for task in unsampled if stage in (None, state.stage_of[task])])

    def halt(self, stage: StageState, why: str) -> None:
        self._out.record(facts.StageHalted(stage.spec.name, f"{stage.spec.at('search')}: {why}"))
        self.take_back_unsampled(stage)


class MetricChecks:
    """Without these, a misspelt metric would cost a whole search, or give a later stage nothing to work on."""

    def __init__(self, out: Recorder, dependencies: Dependencies, trials: Trials, attempts: Attempts) -> None:
        self._out, self._state, self._dependencies, self._trials = out, out.state, dependencies, trials
        self._attempts = attempts
        self._plan: object = None
        self._searches: list[StageState] = []
        self._has_best = False
        self._checked: dict[StageState, object] = {}
        self._sound: set[int] = set()  # the trials whose metric has been seen, and is a number

    def review_searches(self) -> None:
        self._follow_the_plan()
        for stage in (each for each in self._searches if each.listed and not each.halted):
            is_over = not (stage.counts[WAITING] or stage.counts[RUNNING])
            if self._checked.get(stage) != (signs := (stage.counts[SUCCEEDED], is_over)):
                self._checked[stage] = signs
                self._review_search(stage, is_over)
                if is_over and not stage.halted:
                    self._review_outcome(stage)

    def review_needs(self, changes: Changes) -> bool:
        """Of the tasks that have just become ready. Returns whether it has taken any out of the run."""
        self._follow_the_plan()
        if not self._has_best:
            return False
        state, dependencies = self._state, self._dependencies
        whole = (task for stage in changes.stages for task in dependencies.ready_tasks(stage))
        is_served: dict[object, bool] = {}
        unserved = set()
        for task in (*whole, *filter(dependencies.is_ready, changes.tasks)):
            for need in state.stage_of[task].spec.needs:
                group = state.stage_of[task], need, state.values(task, need.same) if need.same else ()
                if need.best and group not in is_served:
                    is_served[group] = self._review_need(task, need, need.best)
                unserved.update([] if is_served.get(group, True) else [task])
        if unserved:
            self._attempts.cancel(sorted(unserved))
        return bool(unserved)

    def _follow_the_plan(self) -> None:
        if self._plan is not self._state.plan:
            stages = self._state.stages.values()
            self._plan, self._checked, self._sound = self._state.plan, {}, set()
            self._searches = [stage for stage in stages if stage.spec.search]
            self._has_best = any(need.best for stage in stages for need in stage.spec.needs)

    def _review_search(self, stage: StageState, is_over: bool) -> None:
        state, search = self._state, stage.spec.search
        assert search is not None
        metric, unsound = search.goal.metric, []
        for task in (each for each in stage.members if state.status[each] == SUCCEEDED and each not in self._sound):
            if best.why_unranked(state, [task], metric):
                unsound.append(task)
            else:
                self._sound.add(task)
        if not (unsound and (why := best.why_unranked(state, unsound, metric))):
            return
        live = (each.live for task, each in state.assigned.items() if state.stage_of[task] is stage and each.live)
        is_reported = len(unsound) < stage.counts[SUCCEEDED] or any(metric in each.findings.metrics for each in live)
        is_hidden = any(metric in state.findings_of(task).metrics for task in unsound)
        if is_hidden or (not is_reported and (is_over or len(unsound) >= SUCCESSES_WITHOUT_THE_METRIC)):
            self._trials.halt(stage, f"the search has stopped, since {why}")
        elif is_reported:
            self._out.note(f'{stage.spec.name}: the search ignores trials that end with no "{metric}".')

    def _review_outcome(self, stage: StageState) -> None:
        state, search = self._state, stage.spec.search
        assert search is not None
        has_ended_well = stage.counts[SUCCEEDED] + stage.counts[PRUNED] == len(stage.members) > 0
        if has_ended_well and not stage.unselected and not best.leaders(state, stage.members, Best(search.goal)):
            self._trials.halt(stage, f'no trial has ended with a finite "{search.goal.metric}". Look at their logs.')

    def _review_need(self, task: int, need: Need, wanted: Best) -> bool:
        """Whether there is a best to give it. If not, the run fails, and the stage's other tasks go on."""
        state, stage, metric = self._state, self._state.stage_of[task], wanted.goal.metric
        successes = [each for each in self._dependencies.sources_by(task, need) if state.status[each] == SUCCEEDED]
        unranked = sum(best.score_of(state, each, wanted) is None for each in successes)
        why = best.why_unranked(state, successes, metric)
        if why or unranked == len(successes):
            why = why or f'none of its successes has a finite "{metric}".'
            text = f"{stage.spec.at('needs')}: {state.ids[task]} cannot be given the best of {need.stage}, since {why}"
            self._out.record(facts.StageFailed(stage.spec.name, text, bad_input=False))
            return False
        if unranked:
            left_out = f"{plural(unranked, 'task')} of {need.stage}"
            self._out.note(f'{stage.spec.name}: `best` leaves out {left_out} with no finite "{metric}".')
        return True
