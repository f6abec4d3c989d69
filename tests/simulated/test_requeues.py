"""A batch script keeps its job wherever sbatch would, on the in-memory scheduler."""

import random

import pytest
from fake_site import stage

from outlast.protocol.backend import JobPhase
from outlast.protocol.body import BatchScript
from outlast.protocol.causes import Cause
from outlast.protocol.requests import CancelRequest
from outlast.store import inbox


def scripts(tasks=1, seconds=100, requeues=True, **keys):
    body = BatchScript([], [], {"SLURM_ARRAY_TASK_COUNT": str(tasks)}, {}, "out", "", "", False, requeues=requeues)
    return stage(tasks=tasks, seconds=seconds, body=body, **keys)


def busy_jobs(fake):
    return [agent.job for agent in fake.agents if agent.running]


def preempt(fake, job):
    """The agent is told first, as by Slurm's TERM."""
    next(agent for agent in fake.agents if agent.job is job).leave(Cause.PREEMPTED, "its job was told to end")
    fake.preempt(job)


@pytest.mark.parametrize("fault", ["preempted", "requeued by the scheduler", "crashed"])
def test_an_interrupted_script_runs_again_in_the_same_job(fake, fault):
    (job,) = fake.start(scripts()).until(lambda: busy_jobs(fake))
    if fault == "preempted":
        preempt(fake, job)
    elif fault == "crashed":
        fake.crash(job.nodes[0])
    else:
        fake.scheduler.start_again(job)
    assert fake.finish().counts.succeeded == 1
    assert fake.jobs_of == {"t[i=0]": [job.id, job.id]}


def test_a_requeued_job_that_is_preempted_before_its_first_word_is_still_kept(fake):
    (job,) = fake.start(scripts()).until(lambda: busy_jobs(fake))
    preempt(fake, job)
    fake.frozen.update(fake.scheduler.nodes)
    fake.until(lambda: job.restarts and job.phase is JobPhase.RUNNING)
    fake.preempt(job)
    fake.frozen.clear()
    assert fake.finish().counts.succeeded == 1
    assert fake.jobs_of == {"t[i=0]": [job.id, job.id]}


def test_a_script_that_has_failed_by_itself_is_retried_in_a_new_job(fake):
    fake.cause_of = lambda task, attempt, node: "error" if attempt == 1 else None
    assert fake.run(scripts(retries=1)).counts.succeeded == 1
    assert len(set(fake.jobs_of["t[i=0]"])) == 2 and not fake.scheduler.calls_of("requeue")


def test_a_job_that_cannot_be_requeued_is_replaced_and_the_user_is_told(fake):
    fake.scheduler.allows_requeues = False
    (job,) = fake.start(scripts()).until(lambda: busy_jobs(fake))
    preempt(fake, job)
    summary = fake.finish()
    assert summary.counts.succeeded == 1 and len(set(fake.jobs_of["t[i=0]"])) == 2
    assert any(f"could not keep job {job.id}" in note and "it is disabled" in note for note in summary.notes)


def test_a_requeued_job_is_not_left_in_the_queue_of_a_cancelled_run(fake):
    (job,) = fake.start(scripts()).until(lambda: busy_jobs(fake))
    fake.scheduler.is_full = True
    preempt(fake, job)
    fake.until(lambda: job.phase is JobPhase.PENDING)
    inbox.send(fake.folder, CancelRequest(None, fake.state.lease))
    assert fake.finish(within=200).counts.succeeded == 0


@pytest.mark.parametrize("delay", range(6))
def test_the_job_is_kept_whenever_the_coordinator_dies(fake, delay):
    (job,) = fake.start(scripts()).until(lambda: busy_jobs(fake))
    fake.wait(60)
    fake.scheduler.start_again(job)
    fake.wait(delay)
    fake.kill_coordinator()
    assert fake.finish().counts.succeeded == 1
    assert fake.jobs_of == {"t[i=0]": [job.id, job.id]}


@pytest.mark.parametrize("seed", [4, 5, 7])
def test_each_script_keeps_a_job_of_its_own_through_any_interruptions(fake, seed):
    chance = random.Random(seed)
    fake.scheduler.is_preemptible = True
    fake.start(scripts(tasks=10, seconds=60, cpus=2))
    for _ in range(12):
        fake.wait(chance.randrange(1, 30))
        fake.scheduler.is_down = chance.random() < 0.2
        for job in chance.sample(jobs := busy_jobs(fake), min(len(jobs), 2)):
            preempt(fake, job) if chance.random() < 0.5 else fake.scheduler.start_again(job)
        if chance.random() < 0.2 and fake.seats:
            fake.kill_coordinator()
            fake.seat_coordinator()
    fake.scheduler.is_down = False
    assert fake.finish().counts.succeeded == 10
    jobs = [set(ids) for ids in fake.jobs_of.values()]
    assert all(len(ids) == 1 for ids in jobs) and len(set.union(*jobs)) == 10, fake.summary().notes


def test_no_job_is_asked_for_before_its_begin_and_the_wait_outlasts_the_login_node(fake):
    begins = fake.clock.time() + 1000
    fake.start(scripts(not_before=begins)).wait(100)
    assert "the --begin of t, in 15m" in fake.waiting_for()[0]
    fake.kill_coordinator()
    assert fake.finish().counts.succeeded == 1
    assert 0 <= fake.starts[0][2] + fake.clock.offset - begins < 120
