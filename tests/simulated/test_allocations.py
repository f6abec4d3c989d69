"""The batch driver, the autoscaler, leases and retries, on the in-memory scheduler. Times are on its fake clock."""

import itertools
import os
import random
from concurrent.futures import Future

import pytest
from fake_site import NODES, stage
from memory_scheduler import InlineWorkers

from outlast.core import events
from outlast.protocol import backend
from outlast.protocol.backend import JobEndKind, JobPhase
from outlast.protocol.causes import EndKind
from outlast.protocol.plan import Need, Stage
from outlast.protocol.requests import CancelRequest, ForgiveRequest
from outlast.store import inbox


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def standbys(fake):
    return [job for job in fake.scheduler.live if job.key.startswith("next")]


# The autoscaler


def test_an_idle_node_is_kept_for_work_to_come_but_no_longer_than_idle(fake):
    stages = stage("slow", seconds=300, cpus=4), stage("quick", 4), stage("after", 4, needs=[Need("slow")])
    fake.start(*stages, idle=60).wait(60)
    assert len(fake.scheduler.live) == 2
    fake.wait(30)
    assert len(fake.scheduler.live) == 1
    assert fake.finish().counts.succeeded == 9


def test_a_node_is_given_back_at_once_when_no_work_is_to_come(fake):
    fake.start(stage("slow", seconds=300, cpus=4), stage("quick", 4), idle=600).wait(25)
    assert len(fake.scheduler.jobs) == 2 and len(fake.scheduler.live) == 1


def test_a_pending_job_is_withdrawn_once_others_have_taken_its_work(fake):
    fake.scheduler.down = {"n2", "n3", "n4"}
    fake.start(stage("quick", 7), stage("slow", seconds=300)).wait(70)
    running, *pending = fake.scheduler.jobs
    assert running.end is None and {job.end.state for job in pending} == {"CANCELLED"}


def test_an_idle_node_makes_way_for_another_pool_at_the_sites_limit(fake):
    stages = stage("a"), stage("b", gpus=1, needs=[Need("a")]), stage("c", needs=[Need("b")])
    assert fake.start(*stages, nodes=1, idle=3000).finish(within=120).counts.succeeded == 3


def test_a_run_outlasts_its_allocations_and_starts_nothing_that_cannot_finish(fake):
    fake.scheduler.time_limit = 240
    fake.run(stage(tasks=6, seconds=70, time=80.0, cpus=4), nodes=1)
    assert fake.causes() == {None: 6} and len(fake.scheduler.jobs) == 2


# Submitting


def test_a_quota_only_slows_the_run(fake):
    fake.scheduler.max_submitted = 2
    assert fake.run(stage(tasks=9), mode="jobs").counts.succeeded == 9


def test_an_array_limit_that_was_not_announced_is_found(fake):
    fake.scheduler.max_array = 5
    assert fake.run(stage(tasks=20), mode="jobs").counts.succeeded == 20
    assert not os.path.exists(fake.folder.agent("1x1-0").path), "a refused job leaves no folder"


def test_submissions_back_off_while_the_scheduler_is_down(fake):
    fake.scheduler.is_down = True
    fake.start(stage()).wait(600)
    pauses = gaps(fake.scheduler.calls_of("submit"))
    assert pauses[0] < 4 and 40 < min(pauses[7:]) <= max(pauses) < 82
    assert "Fake to take a job (it is down)" in fake.waiting_for()
    fake.scheduler.is_down = False
    assert fake.finish().counts.succeeded == 1


@pytest.mark.parametrize("answer", [backend.MaybeSubmitted("timed out"), backend.Submitted(None)])
@pytest.mark.parametrize("is_taken", [True, False])
def test_after_an_unclear_answer_the_queue_is_searched_before_submitting_again(fake, answer, is_taken):
    fake.scheduler.answers.append((answer, is_taken))
    fake.scheduler.is_full = True
    fake.start(stage(), time=600).wait(60)
    assert len(fake.scheduler.live) == 1 and len(fake.scheduler.calls_of("submit")) == 2 - is_taken
    fake.scheduler.is_full = False
    assert fake.finish().counts.succeeded == len(fake.starts) == 1


def test_a_rejection_ends_the_run_with_the_schedulers_words(fake):
    fake.scheduler.answers.append((backend.Rejected("no such account", "Name another."), False))
    summary = fake.run(stage())
    assert (summary.exit_code, summary.problems) == (2, ["Fake refused the job for t: no such account\nName another."])


def test_a_job_that_can_never_start_is_a_refusal_and_is_cancelled(fake):
    fake.scheduler.is_full = True
    fake.start(stage()).until(lambda: fake.scheduler.jobs)
    fake.scheduler.jobs[0].phase = JobPhase.NEVER_STARTS
    assert "will never start it" in fake.finish(within=15).problems[0]


def test_jobs_that_keep_dying_at_their_start_are_given_up_on_with_their_last_words(fake):
    fake.breaks_at_start = lambda job: True
    assert "python: not found" in fake.run(stage()).problems[0] and len(fake.scheduler.jobs) <= 12


# Watching the queue


def test_the_queue_is_looked_at_seldom_until_a_node_goes_quiet(fake):
    fake.start(stage(seconds=1000)).wait(200)
    calm = fake.scheduler.calls_of("list")
    assert min(gaps(calm)) >= 30
    fake.frozen.add("n1")
    fake.wait(60)
    assert max(gaps(fake.scheduler.calls_of("list")[len(calm) :])) <= 6


@pytest.mark.parametrize("trouble", ["is_down", "hides_jobs"])
def test_a_scheduler_that_says_nothing_of_a_job_stops_no_task(fake, trouble):
    fake.start(stage(tasks=4, seconds=400)).until(lambda: fake.running)
    setattr(fake.scheduler, trouble, True)
    fake.wait(300)
    setattr(fake.scheduler, trouble, False)
    fake.finish()
    assert fake.causes() == {None: 4}


@pytest.mark.parametrize(
    ("kind", "tasks", "cause"),
    [
        (JobEndKind.PREEMPTED, 2, "preempted"),
        (JobEndKind.TIME_LIMIT, 2, "preempted"),
        (JobEndKind.OTHER, 2, "node_lost"),
        (JobEndKind.OUT_OF_MEMORY, 1, "oom"),
        (JobEndKind.OUT_OF_MEMORY, 2, "node_lost"),  # either of them may have done it
    ],
)
def test_how_a_job_ended_is_its_tasks_cause(fake, kind, tasks, cause):
    fake.start(stage(tasks=tasks, seconds=30, retries=1)).until(lambda: fake.running)
    fake.scheduler.end(fake.scheduler.jobs[0], "OVER", kind)
    fake.finish(within=60)
    assert fake.causes() == {cause: tasks, None: tasks}


@pytest.mark.parametrize(("is_preemptible", "causes"), [(False, {"preempted": 20}), (True, {"preempted": 25, None: 1})])
def test_a_task_whose_job_keeps_ending_is_given_up_unless_that_job_can_be_preempted(fake, is_preemptible, causes):
    fake.cause_of = lambda name, attempt, *_: "preempted" if attempt <= 25 else None
    fake.scheduler.is_preemptible = is_preemptible
    fake.run(stage(tasks=1))
    assert fake.causes() == causes


def test_a_silent_node_is_given_up_after_lost_after_and_its_job_is_cancelled(fake):
    fake.start(stage(seconds=500), lost_after=90).until(lambda: fake.running)
    fake.frozen.add("n1")
    silent_since = fake.clock.now
    fake.until(lambda: len(fake.starts) == 2)
    _, node, started = fake.starts[1]
    assert node != "n1" and 90 < started - silent_since < 100 and fake.scheduler.jobs[0].end.state == "CANCELLED"


def test_a_suspended_job_is_not_lost(fake):
    fake.start(stage(seconds=30), lost_after=20).until(lambda: fake.running)
    fake.scheduler.jobs[0].phase = JobPhase.SUSPENDED
    fake.wait(200)
    fake.scheduler.jobs[0].phase = JobPhase.RUNNING
    fake.finish()
    assert fake.causes() == {None: 1}


def test_a_jump_in_the_time_of_day_loses_no_node(fake):
    fake.start(stage(seconds=100)).until(lambda: fake.running)
    fake.frozen.add("n1")
    fake.clock.offset += 1000
    fake.wait(30)
    fake.frozen.clear()
    fake.finish()
    assert fake.causes() == {None: 1}


@pytest.mark.parametrize("proof", ["the job's end", "the user's word"])
def test_no_overlap_waits_for_proof(fake, proof):
    fake.start(stage(seconds=50, no_overlap=True), lost_after=20).until(lambda: fake.running)
    fake.frozen.add("n1")
    fake.scheduler.cancel = lambda ids, cluster: None
    fake.wait(120)
    assert len(fake.starts) == 1 and "no_overlap" in fake.waiting_for()[0]
    if proof == "the job's end":
        fake.crash("n1")
    else:
        inbox.send(fake.folder, ForgiveRequest("n1"))
    fake.until(lambda: len(fake.starts) == 2, within=15)


def test_an_end_that_the_scheduler_did_not_confirm_is_said_and_checked_again(fake):
    fake.scheduler.is_full = True
    fake.start(stage(tasks=8)).wait(5)
    fake.scheduler.is_down = True
    inbox.send(fake.folder, CancelRequest(None, 1))
    fake.until(lambda: not fake.seats, within=130)
    assert "did not confirm that this run's jobs are gone" in fake.summary().notes[0]
    fake.scheduler.is_down = False
    fake.seat_coordinator()  # as a second `outlast cancel` does
    assert fake.finish(within=10).state == "stopped" and fake.starts == []


@pytest.mark.parametrize("call", ["submit", "list_jobs"])
def test_jobs_are_still_given_back_after_a_call_has_raised(fake, call):
    def fail_once(*_):
        delattr(fake.scheduler, call)
        raise OSError("a bug in the adapter")

    fake.start(stage(tasks=40, seconds=900), stage("other", gpus=1)).wait(2)
    setattr(fake.scheduler, call, fail_once)
    with pytest.raises(OSError, match="a bug"):
        fake.wait(60)
    assert fake.scheduler.live
    fake.seats[0].coordinator.end(EndKind.STOPPED)  # as its process does
    assert fake.finish(within=30).state == "stopped"


# What is listed after a merge


@pytest.mark.parametrize("looks", range(1, 5))
def test_a_merge_that_ends_at_any_moment_lets_the_next_stage_be_listed(fake, tmp_path, monkeypatch, looks):
    class Slow(Future):
        asked = 0

        def done(self):
            self.asked += 1
            return self.asked >= looks

    merge, start = Slow(), InlineWorkers.start
    merge.set_result([])
    monkeypatch.setattr(
        InlineWorkers,
        "start",
        lambda self, work: merge if "merge_stage" in repr(work) else start(self, work),
    )
    (tmp_path / "lines").write_text("a\nb\n")
    shards = Stage("a", run="1", shards={"count": 1, "merge": "out"}, folder=str(tmp_path))
    late = Stage(
        "b", run="1", needs=[Need("a")], matrix=[{"v": {"lines": "lines", "where": "r.yaml:1"}}], folder=str(tmp_path)
    )
    assert fake.run(shards, late).counts.succeeded == 3


# Retries


def test_transient_failures_are_tried_again_ever_later_on_the_node_at_hand(fake):
    fake.scheduler.nodes = ["n1"]
    fake.cause_of = lambda task, attempt, node: "transient" if attempt < 9 else None
    assert fake.run(stage(seconds=1)).counts.succeeded == 1
    pauses = gaps([started for _, _, started in fake.starts])
    assert pauses == sorted(pauses) and pauses[-1] >= 30 and len(fake.scheduler.jobs) == 1


def test_a_retry_of_a_task_with_its_own_job_keeps_off_the_node_where_it_failed(fake):
    fake.cause_of = lambda task, attempt, node: "error" if attempt < 3 else None
    fake.run(stage(retries=2), mode="jobs")
    assert [job.request.exclude for job in fake.scheduler.jobs] == [(), ("n1",), ("n1", "n2")]


def test_a_retry_on_several_nodes_takes_a_job_that_has_the_node_where_it_was_lost(fake):
    fake.scheduler.nodes = ["n1", "n2"]
    fake.cause_of = lambda task, attempt, node: "node_lost" if (attempt, node) == (1, "n2") else None
    assert fake.run(stage(nodes=2)).counts.succeeded == 1 and len(fake.scheduler.jobs) == 2


def test_a_black_hole_is_set_aside_given_back_and_excluded(fake):
    fake.cause_of = lambda task, attempt, node: "error" if node == "n2" else None
    fake.start(stage(tasks=100, seconds=20)).until(lambda: fake.summary().quarantined == ["n2"])
    before = len(fake.scheduler.jobs)
    fake.preempt(fake.scheduler.jobs[0])
    assert fake.finish().counts.succeeded == 100
    later = fake.scheduler.jobs[before:]
    assert later and all(job.request.exclude == ("n2",) for job in later)


def test_memory_grows_into_a_larger_job(fake):
    fake.cause_of = lambda task, attempt, node: "oom" if attempt < 3 else None
    assert fake.run(stage(mem=500, max_mem=3000), mode="jobs").counts.succeeded == 1
    assert [job.request.capacity.mem for job in fake.scheduler.jobs] == [628, 1128, 2128]


# Leases and takeover


def test_a_node_takes_over_once_the_lease_has_been_silent_and_keeps_a_standby_behind_itself(fake):
    fake.start(stage(tasks=8, seconds=100), lost_after=80).until(lambda: len(fake.running) == 8)
    fake.kill_coordinator()
    died = fake.clock.now
    (seat,) = fake.until(lambda: fake.seats)
    assert 20 <= fake.clock.now - died <= 23
    assert [job.program.after.id for job in fake.until(lambda: standbys(fake))] == [seat.job.id]
    assert fake.finish().counts.succeeded == len(fake.starts) == 8


def test_a_pending_job_takes_over_when_it_starts(fake):
    fake.scheduler.is_full = True
    fake.start(stage("a"), stage("b", gpus=1, needs=[Need("a")])).wait(5)
    fake.kill_coordinator()
    fake.wait(300)
    fake.scheduler.is_full = False
    assert fake.finish().counts.succeeded == 2


def test_the_standby_takes_over_when_the_coordinators_node_dies_with_the_only_job(fake):
    fake.start(stage(seconds=200)).until(lambda: fake.running)
    fake.kill_coordinator()
    fake.until(lambda: standbys(fake))
    fake.crash("n1")
    fake.finish()
    assert fake.causes() == {"node_lost": 1, None: 1} and fake.state.lease >= 3


def test_a_coordinator_moves_out_of_a_job_that_has_no_other_use(fake):
    fake.start(stage("quick", seconds=50, cpus=4), stage("slow", seconds=500, gpus=1))
    fake.until(lambda: len(fake.running) == 2)
    fake.kill_coordinator()
    fake.agents.sort(key=lambda agent: agent.capacity.gpus)  # the first of them takes over
    (first,) = fake.until(lambda: fake.seats)
    assert first.job.request.capacity.gpus == 0
    fake.until(lambda: first.job.end, within=100)
    (second,) = fake.until(lambda: fake.seats, within=3)
    assert second.job.request.capacity.gpus == 1
    fake.finish()
    assert fake.causes() == {None: 2}


def test_a_standby_follows_an_heir_whose_id_was_only_found_in_the_queue(fake):
    fake.start(stage("a", seconds=120), stage("b", gpus=1, needs=[Need("a")])).until(lambda: fake.running)
    fake.kill_coordinator()
    fake.until(lambda: standbys(fake))
    fake.scheduler.is_full = True
    fake.scheduler.answers.extend(
        [(backend.TryLater("busy"), False)] * 2 + [(backend.MaybeSubmitted("timed out"), True)]
    )
    fake.until(lambda: not fake.seats)
    (successor,) = [job for job in fake.scheduler.live if job.request.capacity.gpus]
    assert [job.program.after.id for job in standbys(fake)] == [successor.id]
    fake.breaks_at_start, fake.scheduler.is_full = (lambda job: job is successor), False
    assert fake.finish().counts.succeeded == 2


def test_a_deposed_coordinator_that_wakes_submits_no_standby(fake):
    fake.start(stage(seconds=900)).until(lambda: fake.running)
    fake.kill_coordinator()
    fake.scheduler.answers.append((backend.TryLater("busy"), False))  # so that it has one still to submit
    (old,) = fake.until(lambda: fake.seats)
    fake.wait(3)
    old.is_frozen = True
    fake.seat_coordinator()
    fake.wait(60)
    jobs, old.is_frozen = len(fake.scheduler.jobs), False
    fake.step()
    assert old not in fake.seats and len(fake.scheduler.jobs) == jobs


def test_a_new_coordinator_reads_its_mail_before_it_decides(fake):
    fake.start(stage(seconds=30, infra_retries=0), stage("after", needs=[Need("t")]), lost_after=20)
    fake.until(lambda: fake.running)
    fake.frozen.add("n1")
    (silent,) = fake.agents
    fake.scheduler.cancel = lambda ids, cluster: None
    (seat,) = fake.seats
    seat.coordinator.engine.handle = unless_finishing(seat.coordinator.engine.handle)
    fake.until(lambda: fake.summary().counts.failed)
    fake.kill_coordinator()
    fake.wait(10)
    silent._work()  # its success comes late, while there is no coordinator
    fake.crash("n1")
    del fake.scheduler.cancel
    fake.seat_coordinator()
    assert fake.finish().counts.succeeded == 2


def unless_finishing(handle):
    """Keeps a run from ending, as if its coordinator had died just before that."""
    return lambda event, now: handle(events.Tick() if isinstance(event, events.Finish) else event, now)


def test_a_deposed_coordinator_that_wakes_cancels_and_starts_nothing(fake):
    fake.start(stage(tasks=12, seconds=60), nodes=1).until(lambda: fake.running)
    (old,) = fake.seats
    old.is_frozen = True
    fake.until(lambda: len(fake.seats) == 2 and len(fake.starts) == 8)
    calls = len(fake.scheduler.calls)
    old.is_frozen, fake.seats[1].is_frozen = False, True
    fake.step()
    assert old not in fake.seats and len(fake.scheduler.calls) == calls
    fake.seats[0].is_frozen = False
    assert fake.finish().counts.succeeded == len(fake.starts) == 12


def test_where_nodes_cannot_submit_the_run_finishes_what_fits_and_stops(fake):
    fake.start(stage("a", seconds=100), stage("b", gpus=1, needs=[Need("a")])).until(lambda: fake.running)
    fake.kill_coordinator()
    fake.scheduler.answers.extend([(backend.Rejected("access denied", ""), False)] * 100)
    summary = fake.finish()
    assert summary.counts.succeeded == 1 and "nodes cannot submit jobs here (access denied)" in summary.problems[0]


@pytest.mark.parametrize("seed", range(12))
def test_a_run_finishes_through_random_faults(fake, seed):
    chance = random.Random(seed)
    budgets = {"retries": 1, "infra_retries": 100}
    # Two in a stage are too few to count against a node, even if both fail on the same one.
    fake.cause_of = lambda task, attempt, node: "error" if attempt == 1 and task.endswith(("=7]", "=18]")) else None
    fake.start(
        stage("sweep", 60, chance.choice([1, 15]), **budgets),
        stage("follow", 20, 20, needs=[Need("sweep", ("i",))], gpus=1, no_overlap=True, **budgets),
        stage("pairs", 3, 30, nodes=2, **budgets),
        lost_after=20,
        **chance.choice([{}, {"mode": "jobs"}, {"nodes_per_job": 2}]),
    )
    for _ in range(10):
        fake.wait(chance.randint(1, 15))
        node, fault = chance.choice(NODES), chance.choice(["crash", "freeze", "outage", "preempt", "coordinator"])
        if fault == "crash":
            fake.crash(node)
        elif fault == "freeze":
            fake.frozen.add(node)
        elif fault == "outage":
            fake.scheduler.is_down = True
        elif fault == "coordinator":
            fake.kill_coordinator()
        elif running := [job for job in fake.scheduler.live if job.nodes]:
            fake.preempt(chance.choice(running))
        fake.wait(chance.randint(1, 40))
        fake.scheduler.down, fake.frozen, fake.scheduler.is_down = set(), set(), False
        if not fake.seats and not fake.scheduler.live:
            fake.seat_coordinator()  # the coordinator and every job died together, so the user runs it again
    summary = fake.finish()
    assert (summary.state, summary.counts.succeeded, summary.quarantined) == ("succeeded", 83, [])


@pytest.mark.parametrize(
    ("tasks", "keys", "site", "jobs"),
    [
        (1, {}, {}, [(1, 1, 0)]),
        (6, {}, {}, [(1, 4, 0), (1, 2, 0)]),
        (100, {}, {}, [(1, 4, 0)] * 4),
        (100, {}, {"nodes": 2}, [(1, 4, 0)] * 2),
        (100, {}, {"cpus": 3}, [(1, 3, 0)] * 4),
        (100, {"max_parallel": 3}, {}, [(1, 3, 0)]),
        (3, {"gpus": 1}, {}, [(1, 2, 2), (1, 1, 1)]),
        (3, {"cpus": 2}, {"mode": "jobs"}, [(1, 2, 0)] * 3),
        (1, {"nodes": 3}, {}, [(3, 1, 0)]),
        (16, {}, {"nodes_per_job": 2}, [(2, 4, 0)] * 2),
    ],
)
def test_jobs_fit_the_work_and_the_sites_limits(fake, tasks, keys, site, jobs):
    fake.start(stage(tasks=tasks, seconds=600, **keys), **site).wait(20)
    requests = [job.request for job in fake.scheduler.jobs]
    assert [(each.nodes, each.capacity.cpus, each.capacity.gpus) for each in requests] == jobs
