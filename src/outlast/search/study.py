"""One Optuna study in memory. It is only a cache: whatever it lacks, the next question tells it."""

from __future__ import annotations

import warnings
import zlib
from dataclasses import dataclass

import optuna

from ..protocol.search import Answer, Draw, Question, Search, Trial, TrialState
from . import space

STEP_SCALE = 1000  # Optuna's steps are whole numbers, and an `epoch` may be a fraction
_ENDS = {
    TrialState.COMPLETE: optuna.trial.TrialState.COMPLETE,
    TrialState.PRUNED: optuna.trial.TrialState.PRUNED,
    TrialState.FAILED: optuna.trial.TrialState.PRUNED,  # a sampler would ignore FAIL, and try such values again
    TrialState.UNUSABLE: optuna.trial.TrialState.FAIL,
}

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)


@dataclass
class _Told:
    """What the study has of one task."""

    handle: optuna.Trial
    values: dict[str, str]
    is_followed: bool = False  # its points are judged as they come
    end: Trial | None = None
    last_step: int = -1
    is_hopeless: bool = False

    def leads_to(self, trial: Trial | None) -> bool:
        """A study can be added to, but nothing can be taken back."""
        if trial is None or trial.values != self.values:
            return False
        return self.end is None or (self.end.state, self.end.attempt) == (trial.state, trial.attempt)


class Study:
    """Each trial is drawn with a seed of its own, so a study that is built again repeats no value."""

    def __init__(self, search: Search, seed: str) -> None:
        self.search, self._seed = search, seed
        self._distributions = {each.name: space.distribution_of(each) for each in search.space}
        self._sequences: dict[int, tuple[optuna.Study, list[dict[str, str]]]] = {}  # of `sobol`, by generation
        self._start_over()

    def answer(self, question: Question) -> Answer:
        trials = {trial.task: trial for trial in question.trials}
        if not all(told.leads_to(trials.get(task)) for task, told in self._told.items()):
            self._start_over()
        completed_before = self._completed
        for trial in sorted(question.trials, key=lambda each: each.state is not TrialState.COMPLETE):
            self._tell(trial)
        if self.search.prune == "median" and self._completed > completed_before:
            self._judge_again()
        hopeless = [(each.task, each.attempt) for each in question.trials if self._is_to_be_pruned(each)]
        return Answer({task: self._sample(task, draw) for task, draw in question.unsampled.items()}, hopeless)

    def _start_over(self) -> None:
        self._told: dict[int, _Told] = {}
        self._completed = 0
        self._completed_steps: set[int] = set()
        self._last_step = -1  # that any completed trial has reached
        self._study = optuna.create_study(
            study_name=self._seed,
            direction="minimize" if self.search.goal.is_lowest else "maximize",
            pruner=_pruner_for(self.search),
        )

    def _sample(self, task: int, draw: Draw) -> dict[str, str]:
        if self.search.sampler == "sobol":
            self._told[task] = self._enqueue(self._point_of_the_sequence(draw), is_followed=True)
            return self._told[task].values
        seed = zlib.crc32(f"{self._seed} {draw.number} {draw.generation}".encode())
        if self.search.sampler == "random":
            self._study.sampler = optuna.samplers.RandomSampler(seed=seed)
        else:  # `constant_liar` keeps it away from the values of trials that are still running
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        handle = self._study.ask(self._distributions)
        told = self._told[task] = _Told(handle, self._values_of(handle), is_followed=True)
        return told.values

    def _point_of_the_sequence(self, draw: Draw) -> dict[str, str]:
        if draw.generation not in self._sequences:
            seed = zlib.crc32(f"{self._seed} {draw.generation}".encode())
            study = optuna.create_study(sampler=optuna.samplers.QMCSampler(scramble=True, seed=seed))
            study.tell(study.ask(self._distributions), 0)  # it learns the space from this, which is not of the sequence
            self._sequences[draw.generation] = study, []
        study, points = self._sequences[draw.generation]
        while len(points) <= draw.number:
            points.append(self._values_of(study.ask(self._distributions)))
        return points[draw.number]

    def _values_of(self, handle: optuna.Trial) -> dict[str, str]:
        params = handle.params
        return {each.name: space.as_text(each, params[each.name]) for each in self.search.space}

    def _enqueue(self, values: dict[str, str], is_followed: bool) -> _Told:
        self._study.enqueue_trial({each.name: space.parsed(each, values[each.name]) for each in self.search.space})
        return _Told(self._study.ask(self._distributions), values, is_followed)

    def _tell(self, trial: Trial) -> None:
        if trial.task not in self._told:
            self._told[trial.task] = self._enqueue(trial.values, is_followed=False)
        told = self._told[trial.task]
        if told.end:
            return
        steps = self._report(told, trial) if self.search.prunes else []
        if trial.state is TrialState.COMPLETE:
            self._completed += 1
            self._completed_steps.update(steps)
            self._last_step = max(self._last_step, told.last_step)
        if trial.state is not TrialState.RUNNING:
            told.end, value = trial, trial.value if trial.state is TrialState.COMPLETE else None
            self._study.tell(told.handle, value, _ENDS[trial.state])

    def _report(self, told: _Told, trial: Trial) -> list[int]:
        """Tell it the new points, up to the one at which it gives the trial up. Returns the steps of all its points."""
        points = {round(step * STEP_SCALE): value for step, value in trial.points}
        new = sorted(step for step in points if step > told.last_step)
        # The median is of the completed trials that have the very same step.
        judged = sorted(self._completed_steps.intersection(new)) if trial.state is TrialState.RUNNING else []
        if not told.is_followed:  # it has passed its earlier points under another coordinator
            judged = judged[-1:]
        for step in new:
            told.last_step = step
            # The sampler ranks pruned trials by their last step, which must not depend on how soon they stopped.
            if not told.is_hopeless or trial.state is TrialState.COMPLETE:
                told.handle.report(points[step], step)
            if not told.is_hopeless and (step in judged or self.search.prune == "hyperband"):
                told.is_hopeless = told.handle.should_prune()
        if not told.is_followed and self.search.prune == "hyperband":  # that only filled in the rungs it has passed
            told.is_hopeless = False
        told.is_followed = True
        return list(points)

    def _judge_again(self) -> None:
        """The median has moved, or has only now become known. A trial's next point may be hours away."""
        for told in self._told.values():
            if not (told.end or told.is_hopeless) and told.last_step in self._completed_steps:
                told.is_hopeless = told.handle.should_prune()

    def _is_to_be_pruned(self, trial: Trial) -> bool:
        """Not one that has got as far as any: to stop it would save nothing, and could cut off its checkpoint."""
        told = self._told[trial.task]
        if not (self.search.prunes and trial.may_be_pruned):
            return False
        # Some scripts report NaN until they have a value. So it counts only where a completed trial had one.
        latest = -1 if trial.diverged_at is None else round(trial.diverged_at * STEP_SCALE)
        has_diverged = latest >= 0 and any(told.last_step < step <= latest for step in self._completed_steps)
        return (told.is_hopeless or has_diverged) and max(told.last_step, latest) < self._last_step


def _pruner_for(search: Search) -> optuna.pruners.BasePruner:
    if search.prune == "hyperband":
        return optuna.pruners.HyperbandPruner(min_resource=STEP_SCALE)
    return optuna.pruners.MedianPruner() if search.prune == "median" else optuna.pruners.NopPruner()
