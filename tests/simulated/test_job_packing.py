"""Sizing jobs for work of many stages and sizes, and keeping them full, on the in-memory scheduler."""

import pytest
from fake_site import NODES, one_task_each, stage
from hypothesis import given
from hypothesis import strategies as st
from subjects.busy_sites import DAY, HALF, submissions

from outlast.core.provision.batch.cluster import NodeGroup
from outlast.core.provision.batch.packing import TaskGroup, capacity_for
from outlast.protocol.backend import Obstacle
from outlast.protocol.plan import Need
from outlast.protocol.resources import Capacity, Resources


def gpus_held(fake):
    return sum(job.size.gpus for job in fake.scheduler.running)


def done(fake, name):
    return sum(task.startswith(name) for task, _ in fake.completed)


def test_a_chain_of_stages_holds_no_more_than_one_of_them_needs(fake):
    fake.run(*(stage(f"s{i}", gpus=1, needs=[Need(f"s{i - 1}")] if i else []) for i in range(4)))
    assert [(job.size.cpus, job.size.gpus) for job in fake.scheduler.jobs] == [(1, 1)]


def test_a_limit_on_size_is_not_met_anew_by_each_size(fake):
    fake.scheduler.refuses = lambda job: Obstacle.SIZE if job.capacity.cpus > 2 else None
    fake.start(*one_task_each("sizes", 16, seconds=200)).until(lambda: len(fake.running) == 16, within=30)
    assert submissions(fake) - len(fake.scheduler.jobs) <= 3


def test_a_job_that_was_cut_for_little_work_makes_way_when_an_edit_brings_more(fake):
    fake.start(stage(tasks=1, seconds=40), nodes=1).until(lambda: fake.running)
    fake.edit(stage(tasks=50, seconds=40), nodes=1)
    fake.until(lambda: len(fake.running) == 4, within=100)
    assert [job.size.cpus for job in fake.scheduler.jobs] == [1, 4] and set(fake.causes()) == {None}


SIZES = st.builds(Resources, st.integers(1, 8), st.none() | st.integers(1, 8000), st.sampled_from([0, 0.25, 0.6, 1, 4]))


@given(st.lists(st.builds(TaskGroup, SIZES, st.integers(1, 9), st.integers(0, 2)), min_size=1, max_size=6))
def test_a_packed_job_fits_its_node_and_holds_each_size_as_often_as_its_own_job_would(work):
    node = Capacity(8, 8000, 4)
    group = NodeGroup(frozenset(NODES), node, None, False)
    packed = capacity_for(work, node, group, options_set_memory=False)
    assert all(have <= most for have, most in zip(packed, node, strict=True))
    assert all(packed.slots(size) >= min(tasks, node.slots(size)) for size, tasks, _ in work)
    assert packed.cpus <= sum(size.cpus * tasks for size, tasks, _ in work)


def test_a_job_with_a_long_task_is_not_retired_to_stand_half_idle(fake):
    stages = stage("first", 2, 5), stage("long", 1, 600, needs=[Need("first")])
    fake.start(*stages, nodes=1).wait(20)
    fake.edit(*stages, stage("more", 12, 10), nodes=1)
    fake.until(lambda: done(fake, "more") == 12, within=160)


def test_only_the_jobs_that_a_small_task_will_use_are_widened_for_it(fake):
    fake.start(stage("train", 4, 300, cpus=3, gpus=1), stage("eval", 1, 10, gpus=1), stage("other", 4, 10))
    fake.until(lambda: done(fake, "other") == 4, within=60)
    assert gpus_held(fake) <= 6


@pytest.mark.parametrize("order", [1, -1])
def test_a_stage_with_a_job_time_of_its_own_shares_no_job(fake, order):
    fake.scheduler.time_limit = DAY
    fake.start(*[stage("a"), stage("b")][::order], stages={"a": {"time": 600}}).wait(5)
    assert sorted(job.request.seconds for job in fake.scheduler.jobs) == [600, DAY]


def test_small_jobs_do_not_count_as_whole_nodes_when_work_comes_a_little_at_a_time(fake):
    stages = []
    for i in range(12):
        stages.append(stage(f"train{i}", 1, 3, needs=[Need(f"train{i - 1}")] if i else []))
        stages.append(stage(f"eval{i}", 1, 400, needs=[Need(f"train{i}")]))
    fake.start(*stages).until(lambda: done(fake, "train") == 12 and len(fake.running) == 12, within=120)


def test_the_cpus_beside_tasks_of_much_memory_are_taken_for_others_and_not_for_more_of_those(fake):
    large = stage("large", 40, 600, mem=2500)
    fake.start(large).wait(20)
    assert len(fake.scheduler.jobs) == 4
    fake.edit(large, stage("small", 24, 10, mem=100))
    fake.until(lambda: done(fake, "small") == 24, within=100)


def test_parts_of_gpus_share_one_whatever_else_they_differ_in(fake):
    fake.start(*one_task_each("sizes", 16, seconds=200, gpus=0.25)).until(lambda: len(fake.running) == 16, within=20)
    assert gpus_held(fake) == 4


def test_parts_of_gpus_share_one_on_half_a_node(fake):
    fake.scheduler.held_by_others = dict.fromkeys(NODES, HALF)
    fake.start(stage(tasks=16, seconds=200, gpus=0.25, mem=100)).until(lambda: len(fake.running) == 8, within=30)


def test_a_large_spare_does_not_block_later_jobs_where_none_may_overtake(fake):
    fake.scheduler.held_by_others, fake.scheduler.is_fifo = dict.fromkeys(NODES, HALF), True
    fake.start(stage("a", 24), stage("b", 4, cpus=2, needs=[Need("a")]))
    assert fake.finish(within=120).state == "succeeded"


def test_a_slot_goes_from_one_task_of_two_seconds_to_the_next_without_a_pause(fake):
    fake.start(stage(tasks=200, seconds=2), nodes=1).until(lambda: len(fake.completed) >= 20)
    before = len(fake.completed)
    fake.wait(60)
    assert len(fake.completed) - before == 4 * 60 / 2


@pytest.mark.parametrize("shape", ["stages", "sizes", "after_one"])
@pytest.mark.parametrize(
    ("cluster", "site", "gpus", "at_once"),
    [
        ({}, {}, 0, 16),
        ({}, {"nodes": 1}, 0, 4),
        ({"is_exclusive": True}, {}, 1, 8),
        ({"held_by_others": dict.fromkeys(NODES, HALF)}, {}, 0, 8),
        ({"most_jobs_at_once": 2}, {}, 1, 4),
    ],
    ids=["idle", "one_node", "whole_nodes", "half_held", "two_jobs"],
)
def test_many_small_stages_or_sizes_fill_the_cluster_as_one_matrix_does(fake, shape, cluster, site, gpus, at_once):
    vars(fake.scheduler).update(cluster)
    fake.start(*one_task_each(shape, 16, seconds=600, gpus=gpus), **site)
    fake.until(lambda: len(fake.running) == at_once, within=25)
