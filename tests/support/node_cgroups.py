"""Control groups for the test cluster's nodes. Each node's is below our own, and the node sees it as the root."""

import contextlib
import os
from pathlib import Path

CONTROLLERS = ("cpuacct", "cpuset", "devices", "freezer", "memory")
MOUNTS = Path("/sys/fs/cgroup")


def _own_groups():
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: MOUNTS / name / path.lstrip("/") for _, name, path in rows if name in CONTROLLERS}


def why_unavailable():
    groups = _own_groups()
    if len(groups) < len(CONTROLLERS) or not all(os.access(path, os.W_OK) for path in groups.values()):
        return f"Slurm's cgroup plugins are tested on cgroup v1, with {', '.join(CONTROLLERS)} each mounted by itself"
    return None


@contextlib.contextmanager
def memory_limit(size):
    """Yields the function by which a process enters a group with that many bytes."""
    group = _own_groups()["memory"] / f"outlast-test-{os.urandom(4).hex()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(size))
        yield lambda: (group / "cgroup.procs").write_text("0")
    finally:
        group.rmdir()


class NodeCgroups:
    def __init__(self, cluster_name):
        self._groups = {name: path / cluster_name for name, path in _own_groups().items()}

    def enter(self, node):
        """Shell commands, and then a prefix for the command that is to see the node's group as its root."""
        steps = []
        for controller, parent in self._groups.items():
            for group in (parent, parent / node):
                _make(group, controller)
            steps.append(f"echo 0 > {parent / node}/cgroup.procs")
        remount = [f"umount --lazy {MOUNTS}", f"mount -t tmpfs none {MOUNTS}"]
        remount += [f"mount --mkdir -t cgroup -o {name} none {MOUNTS / name}" for name in CONTROLLERS]
        return f"""{"; ".join(steps)}; unshare --cgroup sh -ec '{"; ".join(remount)}; exec "$@"' sh"""

    def remove(self):
        """Whether they have all gone. One cannot while a process is still dying in it."""
        for parent in self._groups.values():
            for folder, _, _ in os.walk(parent, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return not any(parent.exists() for parent in self._groups.values())


def _make(group, controller):
    if group.exists():
        return
    group.mkdir()
    if controller == "cpuset":  # a new one has no CPUs, and so takes no process
        for name in ("cpuset.cpus", "cpuset.mems"):
            (group / name).write_text((group.parent / name).read_text())
        (group / "cgroup.clone_children").write_text("1")
