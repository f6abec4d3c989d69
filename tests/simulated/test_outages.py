"""Faults that pass, and whom to blame for those that do not: the policy, on the fake scheduler."""

import pytest
from fake_site import NODES, stage

from outlast.protocol import backend
from outlast.protocol.backend import JobPhase, Obstacle
from outlast.protocol.plan import Need
from outlast.store.history import History


def under_way(fake, *stages, done=20, **site_keys):
    fake.start(*stages, **site_keys).until(lambda: len(fake.completed) >= done)


def fail_everywhere(fake, cause, seconds):
    lasts = fake.for_a_while(seconds)
    fake.cause_of = lambda *_: cause if lasts() else None


def assert_all_well(summary, tasks):
    assert (summary.exit_code, summary.counts.succeeded, summary.quarantined) == (0, tasks, [])


@pytest.mark.parametrize(("seconds", "mode"), [(3, "pool"), (30, "pool"), (120, "pool"), (30, "jobs")])
@pytest.mark.parametrize("cause", ["transient", "error"])
def test_an_outage_costs_no_task_and_no_node(fake, cause, seconds, mode):
    under_way(fake, stage(tasks=400, seconds=2), mode=mode)
    fail_everywhere(fake, cause, seconds)
    assert_all_well(fake.finish(), 400)
    assert fake.causes().total() < 400 + 100


@pytest.mark.parametrize(("working", "within"), [(4, 25), (500, 240)])
def test_a_plain_error_in_the_rest_of_a_sweep_is_waited_for_only_briefly(fake, working, within):
    fake.cause_of = lambda name, *_: "error" if int(name.partition("=")[2].rstrip("]")) >= working else None
    fake.start(stage(tasks=2000, seconds=0.1))
    fake.until(lambda: fake.summary().is_probing)
    fake.wait(within)
    assert not fake.summary().is_probing
    counts = fake.finish().counts
    assert counts.succeeded + counts.failed == 2000 and abs(counts.succeeded - working) <= 1


@pytest.mark.parametrize("mode", ["pool", "jobs"])
@pytest.mark.parametrize("cause", ["transient", "error"])
@pytest.mark.parametrize("free", [1, 2])
def test_an_outage_on_a_full_cluster_waits_for_no_other_node(fake, free, cause, mode):
    fake.scheduler.down.update(NODES[free:])
    under_way(fake, stage(tasks=60 * free, seconds=2), done=8, mode=mode)
    fail_everywhere(fake, cause, 12)
    assert_all_well(fake.finish(within=250), 60 * free)


def test_a_retry_that_no_other_node_comes_for_settles_for_its_own(fake):
    fake.scheduler.down.update(NODES[1:])
    fake.cause_of = lambda name, attempt, node: "transient" if attempt == 1 else None
    assert_all_well(fake.start(stage(), mode="jobs").finish(within=300), 1)


def test_a_long_outage_is_explained_gives_nodes_back_and_is_refunded(fake):
    under_way(fake, stage(tasks=400, seconds=2))
    fail_everywhere(fake, "transient", 1200)
    fake.wait(600)
    assert "an outage to pass: t gets the same error on n1, n2, n3" in fake.waiting_for()[0]
    held = []
    for _ in range(300):
        fake.step()
        held.append(sum(job.size.cpus for job in fake.scheduler.running))
    assert sum(held) / len(held) <= 6 and fake.summary().counts.failed == 0
    summary = fake.finish()
    assert_all_well(summary, 400)
    assert any("works again after an outage" in note for note in summary.notes)


def test_an_outage_that_does_not_pass_saves_the_rest_for_later(fake):
    under_way(fake, stage(tasks=400, seconds=2), outage=300)
    fail_everywhere(fake, "transient", 10_000)
    summary = fake.finish(within=500)
    assert "for the site's `outage` of 5m" in summary.problems[0] and summary.counts.waiting > 300
    fake.cause_of = lambda *_: None
    assert_all_well(fake.run(stage(tasks=400, seconds=2)), 400)


def beside_a_large_stage(fake, tasks, outage_from, seconds, **site_keys):
    """Starts a small stage, whose tasks become ready 20 s into the run. The network fails around then."""
    small = stage("small", tasks, 2, needs=[Need("first")])
    fake.start(stage("first", 1, 20), small, stage(tasks=400, seconds=2, max_parallel=8), **site_keys)
    fake.until(lambda: any(name.startswith("first") for name, _ in fake.running))
    fake.wait(outage_from)
    lasts = fake.for_a_while(seconds)
    fake.cause_of = lambda name, *_: "transient" if lasts() and not name.startswith("first") else None


@pytest.mark.parametrize("mode", ["pool", "jobs"])
@pytest.mark.parametrize(("tasks", "seconds"), [(1, 60), (2, 60), (2, 600), (12, 600)])
def test_a_small_stage_waits_out_the_outage_that_a_large_one_shows(fake, tasks, seconds, mode):
    beside_a_large_stage(fake, tasks, 10, seconds, mode=mode)
    assert_all_well(fake.finish(), 401 + tasks)
    assert fake.causes()["transient"] < 150
    assert not any(node.failures for node in History(fake.folder).state.node_history.nodes.values())


def test_stages_that_share_an_outage_wait_no_longer_for_each_other(fake):
    beside_a_large_stage(fake, 2, 10, 10_000, outage=300)
    assert "for the site's `outage` of 5m" in fake.finish(within=500).problems[0]


def test_a_stage_that_fails_by_itself_is_given_up_once_anothers_outage_has_passed(fake):
    beside_a_large_stage(fake, 1, 10, 60)
    of_the_outage = fake.cause_of
    fake.cause_of = lambda name, *rest: "transient" if name.startswith("small") else of_the_outage(name, *rest)
    summary = fake.finish(within=400)
    assert (summary.counts.succeeded, summary.counts.failed, summary.quarantined) == (401, 1, [])


def test_an_outage_revives_no_task_that_was_given_up_before_it(fake):
    fake.cause_of = lambda name, *_: "transient" if name.startswith("small") else None
    fake.start(stage("small"), stage(tasks=800, seconds=2, max_parallel=8))
    fake.until(lambda: fake.summary().counts.failed)
    fake.wait(10)
    fail_everywhere(fake, "transient", 30)
    counts = fake.finish().counts
    assert (counts.succeeded, counts.failed) == (800, 1)


def test_a_new_coordinator_carries_an_outage_on(fake):
    under_way(fake, stage(tasks=400, seconds=2))
    fail_everywhere(fake, "error", 100)
    fake.wait(20)
    fake.kill_coordinator()
    assert_all_well(fake.finish(), 400)


@pytest.mark.parametrize("cause", ["transient", "error"])
@pytest.mark.parametrize(("tasks", "good"), [(1, 0), (5, 0), (100, 60), (400, 380)])
def test_honest_failures_never_wait_out_an_outage(fake, cause, tasks, good):
    fake.cause_of = lambda name, *_: cause if int(name[4:-1]) >= good else None
    summary = fake.start(stage(tasks=tasks, seconds=2)).finish(within=300)
    assert (summary.counts.succeeded, summary.counts.failed, summary.quarantined) == (good, tasks - good, [])


def test_wrong_rows_in_the_middle_are_not_refunded(fake):
    fake.cause_of = lambda name, *_: "error" if 100 <= int(name[4:-1]) < 200 else None
    summary = fake.start(stage(tasks=400, seconds=2)).finish(within=300)
    assert (summary.counts.failed, summary.quarantined) == (100, []) and fake.causes()["error"] < 130


def test_a_script_that_is_mended_while_a_comparison_is_queued_blames_no_node(fake):
    fake.scheduler.most_jobs_at_once = 1
    fake.cause_of = lambda *_: "error"
    fake.start(stage(tasks=24, seconds=2)).until(lambda: fake.summary().paused)
    fake.cause_of, fake.scheduler.most_jobs_at_once = (lambda *_: None), 10
    assert fake.finish().quarantined == []


@pytest.mark.parametrize(("good", "mode"), [("n1", "pool"), ("n4", "pool"), ("n3", "jobs")])
@pytest.mark.parametrize("cause", ["error", "transient"])
def test_blame_holds_when_three_of_four_nodes_are_bad(fake, good, cause, mode):
    fake.cause_of = lambda name, attempt, node: None if node == good else cause
    summary = fake.run(stage(tasks=120, seconds=3), mode=mode)
    assert (summary.counts.succeeded, summary.quarantined) == (120, sorted(set(NODES) - {good}))


def test_a_moment_of_one_nodes_trouble_does_not_set_it_aside(fake):
    under_way(fake, stage(tasks=400, seconds=2))
    lasts = fake.for_a_while(2)
    fake.cause_of = lambda name, attempt, node: "error" if node == "n2" and lasts() else None
    assert_all_well(fake.finish(), 400)
    assert fake.starts[-1][2] - max(at for _, node, at in fake.starts if node == "n2") < 10


@pytest.mark.parametrize("allows_updates", [True, False])
def test_waiting_jobs_keep_off_a_paused_node_only_while_it_is_paused(fake, allows_updates):
    def waiting():
        return [job for job in fake.scheduler.live if job.phase is JobPhase.PENDING and job.request.capacity.cpus == 4]

    fake.scheduler.allows_updates = allows_updates
    fake.fails_health = lambda node: node == "n1"
    fake.scheduler.most_jobs_at_once = 1
    fake.start(stage(tasks=12, seconds=200, cpus=4), mode="jobs")
    fake.until(lambda: fake.summary().paused)
    if allows_updates:
        fake.until(lambda: all("n1" in job.request.exclude for job in waiting()), within=30)
    fake.fails_health = lambda node: False
    fake.until(lambda: not fake.summary().paused and not any(job.request.exclude for job in waiting()), within=90)
    fake.scheduler.most_jobs_at_once = 10
    assert_all_well(fake.finish(), 12)


@pytest.mark.parametrize("seconds", [5, 200])
def test_health_checks_that_fail_everywhere_for_a_while_stop_no_attempt(fake, seconds):
    under_way(fake, stage(tasks=64, seconds=30), done=1)
    fake.fails_health = fake.for_a_while(seconds)
    assert_all_well(fake.finish(), 64)
    assert fake.causes() == {None: 64}


def test_a_health_check_that_fails_on_one_node_sets_it_aside_and_lets_its_tasks_end(fake):
    under_way(fake, stage(tasks=64, seconds=30), done=1)
    fake.wait(5)
    fake.fails_health = lambda node: node == "n3"
    assert fake.finish().quarantined == ["n3"] and fake.causes() == {None: 64}


@pytest.mark.parametrize("mode", ["pool", "jobs"])
@pytest.mark.parametrize("tasks", [1, 200])
def test_a_node_whose_jobs_die_before_their_agent_speaks_is_named_and_avoided(fake, tasks, mode):
    fake.breaks_at_start = lambda job: "n1" in job.nodes
    summary = fake.run(stage(tasks=tasks, seconds=10), mode=mode)
    assert summary.exit_code == 0 and any(note.startswith("n1 is") for note in summary.notes)
    assert summary.quarantined == (["n1"] if tasks > 1 else [])


def test_jobs_that_die_at_their_start_everywhere_for_a_while_end_no_run(fake):
    under_way(fake, stage(tasks=100, seconds=5), mode="jobs")
    fake.breaks_at_start = fake.for_a_while(120)
    assert_all_well(fake.finish(), 100)


def test_an_unfamiliar_sbatch_error_mid_run_is_waited_out(fake):
    under_way(fake, stage(tasks=24, seconds=200, cpus=4), done=1, mode="jobs", nodes=4)
    fake.scheduler.answers += [(backend.Rejected("Plugin says no", "", Obstacle.UNKNOWN), False)] * 8
    assert_all_well(fake.finish(), 24)
    assert not fake.scheduler.answers and "cancelled" not in fake.causes()


def test_a_stage_that_is_refused_mid_run_lets_the_others_finish(fake):
    fake.scheduler.refuses = lambda request: Obstacle.SIZE if request.capacity.gpus else None
    stages = stage("long", 4, 300), stage("first"), stage("refused", gpus=1, needs=[Need("first")])
    summary = fake.run(*stages)
    assert (summary.exit_code, summary.counts.succeeded, fake.causes()) == (2, 5, {None: 5})
    assert "against the rules" in summary.problems[0]


def test_a_fenced_attempt_counts_towards_max_parallel_and_one_empty_queue_lifts_no_fence(fake):
    fake.start(stage(tasks=6, seconds=600, cpus=4, no_overlap=True, max_parallel=2), lost_after=20)
    fake.until(lambda: len(fake.running) == 2)
    task, node = fake.running[0]
    fake.frozen.add(node)
    fake.scheduler.cancel = lambda ids, cluster: None  # as for a node that Slurm cannot reach either
    fake.until(lambda: fake.state.unconfirmed)
    looks = len(fake.scheduler.calls_of("list"))
    fake.scheduler.hides_jobs = True
    fake.until(lambda: len(fake.scheduler.calls_of("list")) > looks)
    fake.scheduler.hides_jobs = False
    for _ in range(200):
        fake.step()
        assert len(fake.running) == 2
    del fake.scheduler.cancel
    fake.crash(node)
    assert fake.finish().counts.succeeded == 6
    history = History(fake.folder)
    assert len(history.attempts(history.find(task))) == 2
