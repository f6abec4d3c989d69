"""Each rule of provisioning that no other test would miss, judged by what users and their scheduler get."""

import copy
import dataclasses

from fake_site import NODES, stage
from subjects.busy_sites import HALF, submissions

from outlast.core.provision.batch import planner
from outlast.protocol.backend import Obstacle


def test_planning_changes_nothing_and_gives_the_same_plan_twice(fake, monkeypatch):
    real, plans = planner.plan, []

    def checked(demand, allocations, cluster, situation):
        def picture():
            known = {name: copy.copy(value) for name, value in vars(cluster.limits).items() if name[0] != "_"}
            return known, [dict(vars(each)) for each in allocations], [dict(vars(each)) for each in agents]

        agents = list(situation.placement.state.agents.values())
        before, plan = picture(), real(demand, allocations, cluster, situation)
        assert picture() == before and plan == real(demand, allocations, cluster, situation)
        plans.append(plan)
        return plan

    monkeypatch.setattr(planner, "plan", checked)
    fake.scheduler.is_full, fake.scheduler.most_jobs_at_once = True, 2
    fake.start(stage(tasks=100, seconds=20)).wait(20)
    fake.scheduler.is_full = False
    fake.finish()
    assert all(any(getattr(plan, part) for plan in plans) for part in ("submit", "drain", "cancel"))


def test_a_job_that_waits_for_no_known_reason_is_replaced_by_smaller_ones(fake):
    fake.scheduler.held_by_others, status = dict.fromkeys(NODES, HALF), fake.scheduler._status
    fake.scheduler._status = lambda job: dataclasses.replace(status(job), obstacle=Obstacle.UNKNOWN)
    assert fake.start(stage(tasks=16)).finish(within=120).counts.succeeded == 16


def test_small_jobs_that_start_one_by_one_are_not_asked_for_one_by_one(fake):
    fake.scheduler.nodes, fake.scheduler.is_full = [f"n{number}" for number in range(100)], True
    fake.start(stage(tasks=500, seconds=3000), time=3600.0).wait(30)
    fake.scheduler.held_by_others = dict.fromkeys(fake.scheduler.nodes, HALF._replace(cpus=4))
    fake.scheduler.is_full, before = False, submissions(fake)
    for node in fake.scheduler.nodes[:40]:
        fake.scheduler.held_by_others[node] = HALF._replace(cpus=3)
        fake.wait(2)
    assert len(fake.running) > 35 and submissions(fake) - before < 10


def test_a_place_under_a_quota_is_used_as_soon_as_it_is_free(fake):
    fake.scheduler.max_submitted = 2
    assert fake.start(stage(tasks=20, seconds=5), mode="jobs").finish(within=180).counts.succeeded == 20


def test_spare_jobs_do_not_keep_running_into_a_quota(fake):
    fake.scheduler.max_submitted, fake.scheduler.is_full = 4, True
    fake.start(stage(tasks=4), mode="jobs").wait(1800)
    assert submissions(fake) < 10


def test_jobs_are_seldom_traded_where_no_larger_one_starts(fake):
    fake.scheduler.held_by_others, fake.scheduler.most_jobs_at_once = dict.fromkeys(NODES, HALF._replace(cpus=3)), 2
    fake.start(stage(tasks=2000, seconds=5)).wait(1800)
    assert len([job for job in fake.scheduler.jobs if job.nodes]) < 15


def test_a_scheduler_that_refuses_exclusions_still_gets_the_work(fake):
    fake.scheduler.refuses = lambda request: Obstacle.UNKNOWN if request.exclude else None
    fake.fails_health = lambda node: node == "n1"
    assert fake.start(stage(tasks=20, cpus=4), mode="jobs", nodes=4).finish(within=600).counts.succeeded == 20


def test_a_node_is_kept_while_its_failures_are_tried_elsewhere(fake):
    fake.cause_of = lambda name, *_: "error" if 100 <= int(name[4:-1]) < 200 else None
    fake.run(stage(tasks=400, seconds=2))
    assert len(fake.scheduler.jobs) < 2 * len(NODES)


def test_a_job_on_several_nodes_is_not_traded_for_one_just_like_it(fake):
    fake.start(stage(tasks=300, seconds=10), nodes_per_job=2, nodes=2).wait(200)
    assert len(fake.scheduler.jobs) == 1


def test_a_trade_does_not_cancel_a_working_job_because_one_of_its_nodes_is_silent(fake):
    fake.frozen = {"n2"}
    fake.start(stage(tasks=8, seconds=11), nodes_per_job=3, nodes=3).wait(6)
    fake.edit(stage(tasks=300, seconds=11), nodes_per_job=3, nodes=3)
    fake.wait(70)
    started = [task for task, _, _ in fake.starts]
    assert len(started) == len(set(started)) > 8
