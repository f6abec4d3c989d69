"""Sizing jobs for a cluster that is full, or has limits that it does not announce, on the in-memory scheduler."""

import random

import pytest
from fake_site import NODES, one_task_each, stage
from subjects.busy_sites import DAY, HALF, HOUR, MINUTE, submissions

from outlast.protocol import backend
from outlast.protocol.backend import Obstacle
from outlast.protocol.inventory import Maintenance
from outlast.protocol.plan import Need


def seconds_to_finish(fake, *stages, **site):
    began = fake.clock.now
    summary = fake.run(*stages, **site)
    assert summary.state == "succeeded", summary.problems
    return fake.clock.now - began


# A busy cluster


@pytest.mark.parametrize("is_fifo", [False, True], ids=["backfill", "fifo"])
def test_scraps_are_taken_within_seconds_and_in_few_calls(fake, is_fifo):
    fake.scheduler.held_by_others, fake.scheduler.is_fifo = dict.fromkeys(NODES, HALF), is_fifo
    assert seconds_to_finish(fake, stage(tasks=16, seconds=100, gpus=1)) < 4 * 100 + 25
    assert submissions(fake) <= 4 and len(fake.scheduler.calls_of("list")) < 25


@pytest.mark.parametrize("idle", [0, 1])
def test_no_more_whole_nodes_are_asked_for_at_first_than_are_idle(fake, idle):
    fake.scheduler.held_by_others = dict.fromkeys(NODES[idle:], HALF)
    fake.scheduler.announced_busy_nodes = frozenset(NODES[idle:])
    fake.run(stage(tasks=64, seconds=100))
    assert [job.size.cpus for job in fake.scheduler.jobs[:3]] == [4] * idle + [1] * (3 - idle)


def test_an_idle_cluster_is_asked_once_and_for_whole_nodes(fake):
    fake.run(stage(tasks=64, seconds=100))
    assert submissions(fake) == 1 and {job.size.cpus for job in fake.scheduler.jobs} == {4}


def test_a_free_node_is_taken_whole_beside_the_scraps_of_the_others(fake):
    fake.scheduler.held_by_others = dict.fromkeys(NODES[1:], HALF)
    fake.start(stage(tasks=100, seconds=600, gpus=1)).wait(20)
    assert sorted(job.size.gpus for job in fake.scheduler.running) == [1, 1, 1, 2]


def test_a_full_cluster_gets_a_few_requests_that_stay_in_place(fake):
    fake.scheduler.nodes, fake.scheduler.is_full = [f"n{number}" for number in range(100)], True
    fake.start(stage(tasks=5000, seconds=600)).wait(60)
    calls, waiting = submissions(fake), fake.scheduler.live
    fake.wait(900)
    assert submissions(fake) == calls <= 4 and fake.scheduler.live == waiting
    assert sorted(job.size.cpus for job in waiting) == [1] * (32 + 16) + [4]


def test_whole_nodes_are_asked_for_again_once_the_cluster_empties(fake):
    fake.scheduler.nodes, fake.scheduler.is_full = [f"n{number}" for number in range(100)], True
    fake.start(stage(tasks=5000, seconds=600)).wait(60)
    fake.scheduler.is_full = False
    fake.wait(30)
    sizes = [job.size.cpus for job in fake.scheduler.running]
    assert sum(sizes) >= 32 * 4 and sizes.count(1) == 32


def test_requests_are_withdrawn_once_every_task_has_started(fake):
    fake.scheduler.held_by_others = dict.fromkeys(NODES, HALF)
    fake.start(stage(tasks=8, seconds=200, gpus=1)).until(lambda: len(fake.starts) == 8)
    fake.wait(15)
    assert fake.scheduler.live == fake.scheduler.running


def test_a_job_that_was_cut_for_larger_tasks_does_not_hold_up_small_ones(fake):
    fake.scheduler.held_by_others = dict.fromkeys(NODES, HALF)
    fake.start(stage("first"), stage("later", 2, cpus=4, needs=[Need("first")]))
    fake.until(lambda: fake.starts, within=15)


def test_scraps_keep_to_the_sites_nodes(fake):
    fake.scheduler.held_by_others = dict.fromkeys(NODES, HALF)
    fake.start(stage(tasks=50, seconds=600), nodes=1).wait(60)
    fake.scheduler.held_by_others = {}
    fake.wait(60)
    assert len(fake.running) == sum(job.size.cpus for job in fake.scheduler.live) == 4
    assert "`nodes: 1`" in fake.seats[0].coordinator.engine.stage_waits()["t"][0]


def test_a_limit_on_running_jobs_keeps_them_large(fake):
    fake.scheduler.most_jobs_at_once = 2
    fake.run(stage(tasks=40, seconds=60))
    assert {job.size.cpus for job in fake.scheduler.jobs} == {4}


def test_the_only_request_is_kept_where_no_smaller_one_can_be_made(fake):
    fake.scheduler.is_full = True
    fake.start(stage(tasks=4)).until(lambda: fake.scheduler.jobs)
    fake.scheduler.submit = lambda request, program: backend.TryLater("closed for now")
    fake.wait(100)
    assert fake.scheduler.live == fake.scheduler.jobs[:1]


def test_a_whole_node_partition_is_packed_and_waited_for(fake):
    fake.scheduler.is_exclusive = fake.scheduler.is_full = True
    fake.start(stage(tasks=8, seconds=100, gpus=1, time=3600.0)).wait(100)
    fake.scheduler.is_full = False
    fake.until(lambda: len(fake.running) == 8, within=5)
    assert submissions(fake) == 1


def test_a_pool_follows_an_escalation(fake):
    fake.cause_of = lambda task, attempt, node: "oom" if (task, attempt) == ("t[i=0]", 1) else None
    fake.start(stage(tasks=9, seconds=100, gpus=1, mem=200, max_mem=800), nodes=1).wait(130)
    assert len(fake.running) == 2 and [job.size.mem for job in fake.scheduler.live] == [2 * 400 + 128]
    assert fake.finish().counts.succeeded == 9 and fake.causes() == {"oom": 1, None: 9}


def test_an_outgrown_job_works_on_while_others_would_get_its_room(fake):
    fake.cause_of = lambda task, attempt, node: "oom" if (task, attempt) == ("t[i=0]", 1) else None
    fake.scheduler.down = set(NODES[1:])
    fake.start(stage(tasks=6, seconds=100, gpus=1, mem=200, max_mem=800)).until(lambda: fake.running)
    fake.scheduler.is_full = True
    assert fake.finish(within=700).counts.succeeded == 6


def test_an_outgrown_job_makes_way_for_a_replacement_that_needs_its_gpus(fake):
    fake.cause_of = lambda task, attempt, node: "oom" if (task, attempt) == ("t[i=0]", 1) else None
    fake.scheduler.down = set(NODES[1:])
    fake.start(stage(tasks=9, seconds=100, gpus=1, mem=200, max_mem=800)).wait(140)
    assert len(fake.running) == 2


@pytest.mark.parametrize("limit", ["most_jobs_at_once", "max_submitted"])
def test_small_jobs_are_traded_for_large_ones_where_few_jobs_are_allowed(fake, limit):
    setattr(fake.scheduler, limit, 2)
    fake.scheduler.is_full = True
    fake.start(stage(tasks=400, seconds=20)).wait(20)
    fake.scheduler.is_full = False
    fake.until(lambda: len(fake.running) == 8, within=300)
    assert fake.causes().keys() == {None}


def test_a_large_job_that_starts_as_it_is_replaced_does_not_exceed_the_sites_nodes(fake):
    fake.scheduler.is_full = True
    fake.start(stage(tasks=40, seconds=600), nodes=1).until(lambda: submissions(fake) == 2)
    fake.scheduler.is_full = False
    fake.wait(60)
    assert len(fake.running) == 4


def test_one_task_that_is_cut_does_not_keep_short_ones_from_older_jobs(fake):
    fake.scheduler.time_limit = 10 * MINUTE
    fake.start(stage(tasks=300, seconds=20), nodes=1).wait(100)
    fake.state.stages["t"].longest_cut = 580
    assert fake.finish().counts.succeeded == 300 and len(fake.scheduler.jobs) <= 4


# Limits


def limit(fake, how, obstacle, is_over):
    """A site refuses a job at once, in words that we know or not, or takes it and never starts it."""
    said = Obstacle.UNKNOWN if how == "filter" else obstacle
    setattr(fake.scheduler, "never_starts" if how == "queue" else "refuses", lambda job: said if is_over(job) else None)


HOW = pytest.mark.parametrize("how", ["refusal", "filter", "queue"])


@HOW
def test_a_limit_on_a_jobs_size_is_found_and_said_once(fake, how):
    limit(fake, how, Obstacle.SIZE, lambda job: job.capacity.cpus > 3)
    summary = fake.run(stage(tasks=40, seconds=100))
    assert summary.counts.succeeded == 40 and len(summary.notes) == 1 and "smaller" in summary.notes[0]


@HOW
def test_a_limit_on_time_is_found_and_leaves_jobs_large(fake, how):
    fake.scheduler.time_limit = None
    limit(fake, how, Obstacle.TIME, lambda job: job.seconds > DAY)
    assert fake.run(stage(tasks=40, seconds=100)).counts.succeeded == 40
    started = [job for job in fake.scheduler.jobs if job.nodes]
    assert {job.request.seconds for job in started} == {DAY} and max(job.size.cpus for job in started) == 4


def test_a_time_limit_that_the_site_has_named_is_tried_first(fake):
    fake.scheduler.time_limit, fake.scheduler.announced_limits = None, (5 * MINUTE, 25 * MINUTE)
    limit(fake, "queue", Obstacle.TIME, lambda job: job.seconds > 25 * MINUTE)
    fake.run(stage())
    assert [job.request.seconds for job in fake.scheduler.jobs] == [7 * DAY, 25 * MINUTE]


@HOW
@pytest.mark.parametrize("mode", ["pool", "jobs"])
def test_a_task_that_asks_for_exactly_the_limits_runs(fake, how, mode):
    limit(fake, "refusal", Obstacle.SIZE, lambda job: job.capacity.mem > 1000)
    too_large = fake.scheduler.refuses
    limit(fake, how, Obstacle.TIME, lambda job: job.seconds > 22 * MINUTE)
    too_long = fake.scheduler.refuses
    fake.scheduler.refuses = lambda job: too_large(job) or too_long(job)
    assert fake.run(stage(tasks=3, mem=1000, time=22.0 * MINUTE), mode=mode).counts.succeeded == 3


@HOW
def test_only_the_refusal_of_one_tasks_job_ends_the_run(fake, how):
    limit(fake, how, Obstacle.SIZE, lambda job: job.capacity.cpus > 1)
    summary = fake.run(stage(tasks=8, cpus=2))
    assert summary.exit_code == 2 and "Ask for less." in summary.problems[0] and submissions(fake) <= 15


def test_a_refusal_while_the_pool_works_only_slows_it(fake):
    fake.scheduler.down = set(NODES[1:])
    fake.start(stage(tasks=40, seconds=30)).until(lambda: fake.running)
    limit(fake, "filter", Obstacle.UNKNOWN, lambda job: True)
    assert fake.finish().counts.succeeded == 40 and fake.causes() == {None: 40}


def test_passing_errors_are_not_taken_for_limits_for_long(fake):
    fake.scheduler.answers.extend([(backend.Rejected("munge is down", "", Obstacle.UNKNOWN), False)] * 8)
    assert fake.run(stage(tasks=8, seconds=600)).counts.succeeded == 8
    assert fake.causes()["preempted"] <= 8


@pytest.mark.parametrize("takeover", [False, True])
def test_an_error_about_a_job_like_one_that_was_taken_teaches_nothing(fake, takeover):
    fake.start(stage(tasks=4, seconds=300), mode="jobs").until(lambda: len(fake.running) == 4)
    if takeover:
        fake.kill_coordinator()
        fake.wait(30)
        fake.seat_coordinator()
    fake.wait(10)
    fake.scheduler.answers.extend([(backend.Rejected("munge is down", "", Obstacle.UNKNOWN), False)] * 4)
    fake.preempt(fake.scheduler.running[-1])
    assert fake.finish().notes == [] and fake.causes() == {"preempted": 1, None: 4}


@pytest.mark.parametrize("mode", ["pool", "jobs"])
def test_a_site_that_takes_no_arrays(fake, mode):
    fake.scheduler.refuses = lambda job: Obstacle.UNKNOWN if job.is_array else None
    summary = fake.run(stage(tasks=16, seconds=100), mode=mode)
    assert summary.counts.succeeded == 16 and summary.notes == []
    assert submissions(fake) == len(fake.scheduler.jobs) + 2


def test_under_a_limit_on_cpu_hours_a_job_gets_smaller_before_it_gets_shorter(fake):
    fake.scheduler.never_starts = lambda job: Obstacle.BOTH if job.capacity.cpus * job.seconds > HOUR else None
    fake.run(stage(tasks=8, seconds=1500))
    assert fake.causes() == {None: 8}


def test_a_standby_keeps_to_a_time_limit_that_an_earlier_coordinator_found(fake):
    limit(fake, "refusal", Obstacle.TIME, lambda job: job.seconds > 30 * MINUTE)
    fake.start(stage(seconds=300)).until(lambda: fake.running)
    fake.kill_coordinator()
    fake.until(lambda: [job for job in fake.scheduler.live if job.key.startswith("next")], within=40)


def test_a_limit_on_gpus_in_use_only_slows_the_run(fake):
    fake.scheduler.most_gpus_at_once = 1
    assert seconds_to_finish(fake, stage(tasks=8, seconds=50, gpus=1)) < 8 * 50 + 40


def test_a_quota_of_one_job_makes_room_for_a_smaller_one(fake):
    fake.scheduler.held_by_others, fake.scheduler.max_submitted = dict.fromkeys(NODES, HALF), 1
    assert fake.run(stage(tasks=4, gpus=1)).counts.succeeded == 4


def test_a_site_that_takes_no_least_time_is_asked_for_that_once(fake):
    fake.scheduler.refuses = lambda job: Obstacle.UNKNOWN if job.least_seconds else None
    fake.scheduler.is_full = True
    fake.start(stage()).wait(100)
    fake.scheduler.is_full = False
    assert fake.finish().notes == [] and submissions(fake) == 2


def test_a_standby_gets_a_gpu_where_the_site_demands_one_and_its_refusal_is_said(fake):
    fake.scheduler.refuses = lambda job: None if job.capacity.gpus else Obstacle.UNKNOWN
    fake.start(stage(seconds=300, gpus=1)).until(lambda: fake.running)
    fake.kill_coordinator()
    (standby,) = fake.until(lambda: [job for job in fake.scheduler.live if job.key.startswith("next")], within=40)
    assert standby.size.gpus == 1 and fake.summary().notes == []
    fake.scheduler.refuses = lambda job: Obstacle.UNKNOWN
    fake.scheduler.end(standby, "CANCELLED")
    assert "refused the standby job (against the rules)" in fake.finish().notes[0]


def test_a_long_prolog_is_waited_out(fake):
    fake.scheduler.has_prolog, fake.frozen = True, set(NODES)
    fake.start(stage()).wait(600)
    assert fake.waiting_for() == ["1 job to start: it has its nodes, and is being launched"]
    fake.frozen = set()
    assert fake.finish().counts.succeeded == len(fake.scheduler.jobs) == 1


# Time


@pytest.mark.parametrize("mode", ["pool", "jobs"])
def test_short_tasks_start_in_a_gap(fake, mode):
    fake.scheduler.gap = 3 * MINUTE
    assert seconds_to_finish(fake, stage(tasks=8), mode=mode) < 40


@pytest.mark.parametrize("mode", ["pool", "jobs"])
@pytest.mark.parametrize("tasks", [3, 12])
def test_no_task_is_put_in_a_short_job_while_a_long_one_would_start(fake, mode, tasks):
    fake.scheduler.is_full = True
    fake.start(stage(tasks=tasks, seconds=1000), mode=mode).wait(100)
    fake.scheduler.jobs.reverse()  # so the short ones start, and say hello, first
    fake.scheduler.nodes += ["n5", "n6", "n7", "n8"]
    fake.scheduler.is_full = False
    fake.finish()
    assert fake.causes() == {None: tasks}


def test_a_long_task_without_a_time_is_cut_once_in_a_gap_and_keeps_its_place_in_the_queue(fake):
    fake.scheduler.gap = 3 * MINUTE
    fake.start(stage(seconds=1000)).wait(600)
    assert fake.causes() == {"preempted": 1} and not fake.running
    fake.scheduler.gap = HOUR
    assert fake.finish().counts.succeeded == 1 and len(fake.starts) == 2
    assert fake.scheduler.jobs[0].nodes, "the first job that it asked for is the one that it finished in"


def test_a_long_task_without_a_time_finishes_just_under_a_limit_that_is_not_round(fake):
    limit(fake, "refusal", Obstacle.TIME, lambda job: job.seconds > 13 * MINUTE)
    assert fake.run(stage(seconds=12 * MINUTE)).counts.succeeded == 1


@pytest.mark.parametrize("how", ["time_limit", "cuts_time_to"])
def test_a_task_that_no_allocation_can_hold_is_given_up(fake, how):
    setattr(fake.scheduler, how, 4 * MINUTE)
    summary = fake.run(stage(seconds=1000))
    assert "ran for 3 whole allocations" in summary.failures[0].next and len(fake.starts) <= 4


def test_no_task_starts_that_the_granted_time_cannot_hold(fake):
    fake.scheduler.gap = 5 * MINUTE
    fake.start(stage("a", 4, seconds=20), stage("b", seconds=500, time=600.0, needs=[Need("a")])).wait(200)
    assert len(fake.starts) == 4
    fake.scheduler.gap = HOUR
    fake.finish()
    assert fake.causes() == {None: 5}


def test_the_least_time_follows_what_tasks_have_taken(fake):
    fake.start(stage(tasks=40, seconds=400)).until(lambda: len(fake.starts) == 32)
    fake.scheduler.gap = 20 * MINUTE
    fake.preempt(fake.scheduler.jobs[0])
    assert fake.finish().counts.succeeded == 40
    assert {job.request.least_seconds for job in fake.scheduler.jobs} == {None, 15 * MINUTE}


def test_a_job_asks_for_the_time_until_maintenance(fake):
    fake.scheduler.time_limit = None
    fake.scheduler.maintenance = (Maintenance(fake.clock.time() + 2 * DAY, frozenset(NODES)),)
    fake.run(stage("untimed"), stage("long", time=3.0 * DAY))
    asked = sorted(job.request.seconds for job in fake.scheduler.jobs)
    assert 1.5 * DAY < asked[0] < 2 * DAY and asked[1] > 3 * DAY


@pytest.mark.parametrize("seed", range(25))
def test_wherever_one_tasks_job_is_allowed_the_run_finishes(fake, seed):
    chance, scheduler = random.Random(seed), fake.scheduler
    size = {"cpus": chance.choice([1, 2]), "gpus": chance.choice([0, 1]), "mem": chance.choice([None, 700])}
    size["time"] = chance.choice([None, 10.0 * MINUTE])
    most_cpus, most_mem = chance.randint(size["cpus"], 4), chance.choice([700, 1500, 4000])
    most_time = chance.choice([10 * MINUTE, 17 * MINUTE, HOUR])
    scheduler.time_limit = chance.choice([HOUR, None])
    scheduler.held_by_others = {node: HALF for node in NODES if chance.random() < 0.5}
    scheduler.is_fifo, scheduler.max_submitted = chance.random() < 0.5, chance.choice([1, 3, 1000])
    scheduler.most_gpus_at_once, scheduler.most_jobs_at_once = chance.choice([1, 8]), chance.choice([1, 2, 100])
    scheduler.announced_max_array = chance.choice([0, 3, 100])

    def obstacle(job):
        if job.capacity.cpus > most_cpus or job.capacity.mem > most_mem:
            return Obstacle.SIZE
        return Obstacle.TIME if job.seconds > most_time else None

    how = chance.choice(["refusal", "filter", "queue"])
    if how == "queue":
        scheduler.never_starts = obstacle
    else:
        scheduler.refuses = lambda job: obstacle(job) and (Obstacle.UNKNOWN if how == "filter" else obstacle(job))
    stages = stage("a", 12, 20, **size), stage("b", 6, 20, needs=[Need("a", ("i",))])
    if seed % 2:
        stages = one_task_each(chance.choice(["stages", "after_one"]), 12, seconds=20, **size)[:12]
        stages += one_task_each("sizes", 18, seconds=20)[12:]
    summary = fake.run(*stages, **chance.choice([{}, {}, {"mode": "jobs"}, {"nodes": 1}, {"nodes_per_job": 2}]))
    assert summary.state == "succeeded" and fake.causes() == {None: 18}, summary.problems
    assert submissions(fake) < 120
