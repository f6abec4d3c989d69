"""What an agent has to give its attempts: CPUs, memory, GPUs, ports and open files."""

from __future__ import annotations

import resource

from ...base.process import procs
from ...protocol.messages import WrittenOff
from ...protocol.resources import GPU_DIGITS, Resources, gpu_to_share
from ..launch.rendezvous import Ports
from ..node.share import Share
from .attempt import Attempt, Slot

FILES_PER_ATTEMPT, OWN_FILES = 2, 24


class Allocator:
    """GPUs go by the ids that tasks see. `numbers` has the node's own, which is how the coordinator knows them."""

    def __init__(self, share: Share, gpu_numbers: list[str]) -> None:
        self._cpus, self._mem, self._gpus = share.cpus, share.mem, list(share.gpus)  # that are free
        self._shared: dict[str, float] = {}  # how much is taken of each GPU that is in use in parts
        self._attempts = 0
        is_renumbered = len(gpu_numbers) == len(share.gpus) and all(gpu_numbers)
        self.numbers = dict(zip(share.gpus, gpu_numbers if is_renumbered else share.gpus))
        self.open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_attempts = max(1, (self.open_files - OWN_FILES) // FILES_PER_ATTEMPT)
        self.ports = Ports()
        self.sick: set[str] = set()
        self.abandoned: list[Attempt] = []

    @property
    def lacks_files(self) -> bool:
        return self._attempts >= self.most_attempts and self._cpus > 0

    def fits(self, size: Resources) -> bool:
        if size.cpus > self._cpus or (size.mem or 0) > self._mem or self._attempts >= self.most_attempts:
            return False
        return self.has_gpus(size)

    def has_cpus(self, count: int) -> bool:
        return count <= self._cpus

    def has_gpus(self, size: Resources) -> bool:
        return not size.gpus or size.gpus <= len(self._good_gpus()) or self._to_share(size) is not None

    def add_cpus(self, count: int) -> None:
        self._cpus += count

    def take(self, size: Resources, now: float) -> Slot:
        self._cpus -= size.cpus
        self._mem -= size.mem or 0
        self._attempts += 1
        return Slot(self._take_gpus(size) if size.gpus else [], self.ports.take(now))

    def put_back(self, size: Resources, slot: Slot) -> None:
        self._cpus += size.cpus
        self._mem += size.mem or 0
        self._attempts -= 1
        self.ports.give_back(slot.port)
        for gpu in slot.gpus:
            left = round(self._shared.pop(gpu, 0) - size.gpus, GPU_DIGITS)
            if left > 0:
                self._shared[gpu] = left
            else:
                self._gpus.append(gpu)

    def recover(self) -> bool:
        """Take back what abandoned attempts held that have died after all. Whether there were any."""
        dead = [attempt for attempt in self.abandoned if not _lives_on(attempt)]
        for attempt in dead:
            self.abandoned.remove(attempt)
            self.put_back(attempt.work.size, attempt.slot)
        return bool(dead)

    def written_off(self) -> WrittenOff:
        sizes = [attempt.work.size for attempt in self.abandoned]
        gpus = [self.numbers[gpu] for attempt in self.abandoned for gpu in attempt.gpus]
        return WrittenOff(sum(size.cpus for size in sizes), sum(size.mem or 0 for size in sizes), gpus)

    def _take_gpus(self, size: Resources) -> list[str]:
        shared = self._to_share(size)
        taken = [shared] if shared else self._good_gpus()[: size.gpus_for(1)]
        if size.shares_a_gpu:
            self._shared[taken[0]] = self._shared.get(taken[0], 0) + size.gpus
        self._gpus = [gpu for gpu in self._gpus if gpu not in taken]
        return taken

    def _to_share(self, size: Resources) -> str | None:
        if not size.shares_a_gpu:
            return None
        return gpu_to_share({gpu: load for gpu, load in self._shared.items() if gpu not in self.sick}, size.gpus)

    def _good_gpus(self) -> list[str]:
        return [gpu for gpu in self._gpus if gpu not in self.sick]


def _lives_on(attempt: Attempt) -> bool:
    return bool(attempt.processes.living) or any(map(procs.is_running, attempt.processes.tree))
