"""Random faults on the real cluster, one at a time, with a record of those that may end an attempt."""

import contextlib
import math
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass

from flaky_fs import HANG
from harness import kill
from testbed import NODES

# What tasks and sbatch look for in the cluster's home.
NO_NAMES, NO_SBATCH = "no-names", "no-sbatch"


@dataclass
class Blow:
    """A fault of one node."""

    name: str
    node: str
    began: float
    ended: float = math.inf


class Chaos(threading.Thread):
    def __init__(self, cluster, data, seed):
        super().__init__(daemon=True)
        self.cluster, self.data, self.chance = cluster, data, random.Random(seed)
        self.is_over, self.is_calm = threading.Event(), threading.Event()
        self.faults, self.blows, self.controller_crashes = Counter(), [], []
        self.sound_folder = threading.Lock()  # hold it to keep the run folder's filesystem from failing

    def run(self):
        of_a_node = [self.crash_node, self.freeze_node, self.preempt, self.kill_agent, self.lose_mount]
        harmless = [self.crash_controller, self.kill_coordinator, self.fail_folder, self.hang_folder]
        harmless += [self.fail_names, self.fail_sbatch, self.others_submit, self.hang_data]
        while not self.is_over.is_set():
            for fault in self.chance.sample(of_a_node + harmless, len(of_a_node + harmless)):
                if self.is_over.wait(self.chance.uniform(2, 12)):
                    break
                blow = Blow(fault.__name__, self.chance.choice(NODES), time.time())
                if fault in of_a_node:
                    self.blows.append(blow)
                if fault(blow.node) is not False:
                    self.faults[blow.name] += 1
                blow.ended = time.time()
        self.is_calm.set()
        threading.Event().wait()  # hosts die with the thread that revived them

    def _hold(self):
        self.is_over.wait(self.chance.uniform(3, 35))

    def crash_node(self, node):
        self.cluster.crash(node)
        self._hold()
        self.cluster.revive(node)

    def freeze_node(self, node):
        self.cluster.freeze(node)
        self._hold()
        self.cluster.thaw(node)

    def preempt(self, node):
        self.cluster.slurm("srun", "--immediate=15", "--exclusive", f"--nodelist={node}", "true", check=False)

    def kill_agent(self, node):
        return self._kill([node], "outlast.agent.guardian")

    def lose_mount(self, node):
        with self.cluster.covering(node, self.cluster.flaky.mount):
            self._hold()

    def crash_controller(self, _):
        self.cluster.crash("ctl")
        self.controller_crashes.append(time.time())
        self._hold()
        self.cluster.revive("ctl")

    def kill_coordinator(self, _):
        return self._kill(["login", *NODES], "outlast.coordinator.main")

    def fail_folder(self, _):
        with self.sound_folder, self.cluster.flaky.failing(self.chance.choice(["ESTALE", "EIO", "EROFS"])):
            self._hold()

    def hang_folder(self, _):
        with self.sound_folder, self.cluster.flaky.failing(HANG):
            self._hold()

    def hang_data(self, _):
        with self.data.failing(HANG):
            self._hold()

    def fail_names(self, _):
        with self._flag(NO_NAMES):
            self._hold()

    def fail_sbatch(self, _):
        with self._flag(NO_SBATCH):
            self._hold()

    def others_submit(self, _):
        for _ in range(self.chance.randint(2, 6)):
            size = [f"--cpus-per-task={self.chance.randint(1, 4)}", "--partition=scavenge", "--time=2"]
            job = ["--job-name=other", "--output=/dev/null", "--chdir=/", f"--wrap=sleep {self.chance.randint(15, 60)}"]
            self.cluster.slurm("sbatch", *size, *job, check=False)

    @contextlib.contextmanager
    def _flag(self, name):
        (self.cluster.home / name).touch()
        yield
        (self.cluster.home / name).unlink()

    def _kill(self, hosts, module):
        lines = {process: line for host in hosts for process, line in self.cluster.processes(host).items()}
        found = [process for process, line in lines.items() if module in line and "python" in line.partition(" ")[0]]
        if found:
            kill(self.chance.choice(found))
        return bool(found)
