"""Searches and budgets on the fake site, with the real Optuna."""

import random
import statistics

import pytest
from fake_site import stage

from outlast.core.search.questions import Questions
from outlast.protocol.plan import Need
from outlast.protocol.search import Best, Dimension, Draw, Goal, Question, Scale, Search, Trial, TrialState
from outlast.search.study import Study

LOSS = Goal("loss", is_lowest=True)


def searching(trials, sampler="tpe", prune="none", seconds=10, **keys):
    spec = stage(seconds=seconds, **keys)
    spec.search = Search(LOSS, trials, [Dimension("x", Scale.UNIFORM, 0, 1)], sampler, prune, seed=1)
    spec.matrix = [{"trial": {"range": [0, trials - 1, 1, 0]}}]
    return spec


def bowl(params, step):
    return abs(float(params.get("x", 0)) - 0.3) + 1 / step


def xs(fake):
    return [float(own[0]["x"]) for own in fake.values.values() if own[0]]


@pytest.fixture
def told(monkeypatch):
    """Every trial that a study is told of."""
    seen, answer = [], Study.answer
    monkeypatch.setattr(Study, "answer", lambda self, question: seen.extend(question.trials) or answer(self, question))
    return seen


def test_later_trials_are_drawn_from_what_the_earlier_ones_found(fake):
    fake.loss_of = bowl
    assert fake.run(searching(60, seconds=1, max_parallel=2)).exit_code == 0
    assert statistics.median(abs(x - 0.3) for x in xs(fake)[-30:]) < 0.17  # at random it is 0.25


def test_a_trial_starts_as_soon_as_one_has_ended(fake):
    fake.loss_of = bowl
    fake.run(searching(20, prune="median", seconds=60, max_parallel=3))
    starts = sorted(at for _, _, at in fake.starts)
    assert (
        fake.causes()["pruned"] > 3
        and min(later - earlier for earlier, later in zip(starts[5:], starts[8:], strict=False)) < 60
    )


@pytest.mark.parametrize("sampler", ["random", "sobol"])
def test_a_takeover_changes_no_value_of_a_sampler_that_ignores_results(fake, sampler):
    fake.loss_of = bowl
    fake.start(searching(12, sampler, max_parallel=2)).until(lambda: len(fake.starts) >= 5)
    fake.kill_coordinator()
    fake.finish()
    study = Study(fake.state.stages["t"].spec.search, "1")
    assert xs(fake) == [float(study._sample(number, Draw(number, 0))["x"]) for number in range(12)]
    assert len(set(xs(fake))) == 12


@pytest.mark.parametrize("seed", range(12))
def test_whatever_breaks_each_trial_keeps_its_values_and_ends_once(fake, told, seed):
    chance, fake.loss_of = random.Random(seed), bowl
    sampler, prune = chance.choice(["tpe", "random", "sobol"]), chance.choice(["median", "hyperband"])
    keys = chance.choice([{}, {"nodes": 2}, {"gpus": 0.5}])
    after = stage("after", needs=[Need("t", best=Best(LOSS))])
    fake.start(
        searching(16, sampler, prune, seconds=20, max_parallel=3, **keys), after, mode=chance.choice(["pool", "auto"])
    )
    for _ in range(5):
        fake.wait(chance.randrange(5, 25))
        if fake.seats and not fake.state.ending and chance.random() < 0.4:
            fake.kill_coordinator()
        elif jobs := [agent.job for agent in fake.agents if agent.running]:
            fake.preempt(chance.choice(jobs))
    summary = fake.finish()
    assert summary.exit_code == 0 and summary.counts.succeeded + summary.counts.pruned == 17
    assert all(each == own[0] for own in fake.values.values() for each in own) and len(set(xs(fake))) == 16
    assert fake.causes()["pruned"] <= summary.counts.pruned
    assert not {TrialState.FAILED, TrialState.UNUSABLE} & {trial.state for trial in told}


@pytest.mark.parametrize(("cause", "state"), [("error", TrialState.FAILED), ("node_lost", TrialState.UNUSABLE)])
def test_only_a_trials_own_failure_counts_against_its_values(fake, told, cause, state):
    fake.loss_of, fake.cause_of = bowl, lambda task_id, *_: cause if task_id == "t[trial=1]" else None
    assert fake.run(searching(12, max_parallel=1, infra_retries=1)).counts.failed == 1
    assert {trial.state for trial in told if trial.task == 1} - {TrialState.RUNNING} == {state}


def test_a_trial_that_an_edit_has_made_stale_guides_nothing(fake, told):
    fake.loss_of = bowl
    fake.start(searching(8, max_parallel=2)).until(lambda: len(fake.starts) == 6 and len(fake.running) == 2)
    before = {task_id: own[0]["x"] for task_id, own in fake.values.items()}
    edited = searching(8, seconds=11, max_parallel=2)
    edited.search.seed = 2
    fake.edit(edited)
    told.clear()
    fake.until(lambda: fake.state.ending)
    assert told and not {trial.values["x"] for trial in told} & set(before.values())
    assert all(fake.values[task_id][-1]["x"] != x for task_id, x in before.items())


def test_an_edit_can_add_trials_and_take_away_those_that_have_not_started(fake):
    fake.loss_of = bowl
    fake.start(searching(50, max_parallel=2)).until(lambda: len(fake.starts) == 2)
    fake.edit(searching(4, max_parallel=2))
    fake.edit(searching(6, max_parallel=2))
    assert fake.finish().counts.total == len(fake.starts) == 6


def test_a_trial_that_awaits_its_values_can_be_cancelled(fake, monkeypatch):
    monkeypatch.setattr(Questions, "take", lambda self: [])
    fake.start(searching(3)).until(lambda: fake.state.assigned)
    fake.seats[0].coordinator.end("cancelled")
    assert fake.finish(within=10).counts.waiting == 3 and not fake.starts


def test_a_sampler_that_raises_halts_its_stage_and_stops_no_running_trial(fake, monkeypatch):
    fake.loss_of = bowl
    fake.start(searching(9, max_parallel=2)).until(lambda: len(fake.starts) == 2)
    monkeypatch.setattr(Study, "answer", lambda *_: 1 / 0)
    summary = fake.finish()
    assert (summary.exit_code, summary.counts.succeeded) == (1, 2) and "ZeroDivisionError" in summary.problems[0]


@pytest.mark.parametrize(("kind", "keys"), [("gpu", {"gpus": 2}), ("cpu", {"cpus": 1, "nodes": 2})])
def test_a_spent_budget_starts_nothing_stops_nothing_and_can_be_raised(fake, kind, keys):
    spec, fake.budget = stage(tasks=10, seconds=100, max_parallel=2, **keys), {kind: 700}
    summary = fake.run(spec)
    assert (summary.exit_code, summary.counts.succeeded, set(fake.causes())) == (3, 4, {None})
    assert "`budget` is spent" in summary.problems[0]
    jobs = len(fake.state.jobs)
    assert fake.run(spec).counts.succeeded == 4 and len(fake.state.jobs) == jobs
    fake.budget = {kind: 2000}
    assert fake.run(spec).exit_code == 0


def test_failed_attempts_spend_the_budget_and_a_live_run_takes_a_larger_one(fake):
    fake.budget, fake.cause_of = (
        {"cpu": 400},
        lambda task_id, attempt, _: "error" if attempt == 1 and "s0" in task_id else None,
    )
    stages = stage("s0", seconds=250, retries=1), stage("s1", seconds=2000)
    fake.start(*stages).until(lambda: fake.causes()["error"])
    fake.wait(200)
    assert len(fake.starts) == 2 and "`budget` is spent" in fake.waiting_for()[0]
    fake.budget = {"cpu": 9000}
    fake.edit(*stages)
    assert fake.finish().exit_code == 0


def test_days_in_which_a_run_stood_still_cost_none_of_its_budget(fake):
    spec, fake.budget = stage(tasks=2, seconds=100), {"cpu": 1000}
    fake.start(spec).until(lambda: len(fake.starts) == 2)
    fake.wait(3)
    fake.kill_coordinator()
    for job in fake.scheduler.live:
        fake.scheduler.end(job, "NODE_FAIL")
    fake.clock.now += 200_000
    assert fake.run(spec).exit_code == 0


@pytest.mark.parametrize(("step", "is_pruned"), [(5, False), (10, True), (30, False)])
def test_nan_prunes_only_where_a_success_had_a_number_and_steps_are_left(step, is_pruned):
    search = searching(9, prune="median").search
    done = Trial(0, 1, {"x": "0.1"}, TrialState.COMPLETE, 1, [[10, 3], [20, 2], [30, 1]])
    running = Trial(1, 1, {"x": "0.2"}, TrialState.RUNNING, None, [], diverged_at=step, may_be_pruned=True)
    assert bool(Study(search, "1").answer(Question("t", "", search, [done, running], {})).hopeless) == is_pruned
