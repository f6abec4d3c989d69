"""Costs grow no faster than the job, and next to nothing is done while nothing happens. None of this is timed."""

import os
from collections import Counter
from types import SimpleNamespace

from fake_site import stage

from outlast.coordinator.pacing import Pacing
from outlast.protocol import requests
from outlast.store import inbox


def test_the_coordinator_rests_only_while_no_agent_can_run_out_of_tasks(fake):
    def rest(queued, mean_wall):
        fake.state.stage_of[0].mean_wall = mean_wall
        for agent, count in zip(fake.state.agents.values(), queued, strict=True):
            agent.free = agent.free._replace(cpus=-count)
        rests = []
        Pacing(fake.state, fake.clock, SimpleNamespace(wait=rests.append)).rest()
        return rests[0]

    fake.start(stage(tasks=8, seconds=3000)).until(lambda: len(fake.running) == 8)
    assert rest((0, 400), 0.04) == rest((80, 80), 0.0001) < rest((8, 400), 0.04) < rest((80, 400), 0.04)
    assert rest((8, 400), 0.04) < 8 * 0.04 / 4, "the time in which four CPUs get through the shorter queue"


def test_the_coordinator_seldom_looks_at_quiet_agents_and_still_hears_a_cancel(fake, monkeypatch):
    fake.start(stage(tasks=16, seconds=3000))
    fake.until(lambda: len(fake.running) == 16)
    fake.wait(60)
    coordinator, opened, real_open = fake.seats[0].coordinator, Counter(), os.open
    for _ in range(300):
        fake.clock.now += 0.2
        for agent in fake.agents:
            agent.step()
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "open", lambda path, *rest: opened.update([os.path.basename(path)]) or real_open(path, *rest)
            )
            coordinator.step()
    assert 0 < opened.pop("outbox") / len(fake.agents) / 60 < 0.5 and opened.total() / 60 < 0.5
    inbox.send(fake.folder, requests.CancelRequest(None, fake.state.lease))
    fake.until(lambda: not fake.running, within=4)
