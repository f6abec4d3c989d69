"""Which processes belong to which attempt, including those that left its session or lost their parent."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import signal
import stat
from collections.abc import Mapping

from ...base.io.file_jobs import Note
from ...base.process import ownership, procs
from ...base.process.ownership import Child
from ...base.process.procs import Process
from ...protocol.programs import MARK
from ..schedulers.job import Job
from ..schedulers.registry import STEP_COMMANDS

_SHELLS = ("bash", "sh", "dash", "zsh")
_NO_OWNER = ""


class Trees:
    """Sorts this agent's descendants by attempt, and kills those whose attempt is over.

    In a job it also finds the attempts' steps, which are children of the scheduler's daemon and may have been started
    from another node. Only their mark tells whose they are.
    """

    def __init__(self, mark: str, job: Job) -> None:
        self._mark = mark
        self._run_mark = mark.partition("/")[0] + "/" if job.step_daemon else None
        self._pid, self._job = os.getpid(), job
        self._foreign: set[int] = set()  # not ours, so never read again
        self._seen: dict[int, str] = {}  # the owner of each process that has been read since the last scan began
        self._owners: dict[tuple[int, int], str] = {}  # by id and time of birth

    def scan(self, leaders: Mapping[str, list[Child]]) -> dict[str, list[Process]]:
        """Each live attempt's processes, given those that were started for it."""
        pids = set(procs.all_pids())
        self._foreign &= pids
        children = procs.children_by_parent(pids - self._foreign)
        roots = children.get(self._pid, [])
        sessions = _sessions(leaders)
        first_start = _first_start(leaders, roots)
        trees: dict[str, list[Process]] = {name: [] for name in leaders}
        ours: set[int] = set()
        for root in roots:
            tree = procs.subtree(root, children)
            ours.update(process.pid for process in tree)
            owner = sessions.get(root.pid) or sessions.get(root.session) or self._owner_of(root)
            if owner in trees:
                trees[owner] += (process for process in tree if process.state != "Z")
            # One that cleared its environment unseen lives as long as any attempt that could have started it.
            elif owner or first_start is None or (root.born, root.pid) < first_start:
                for process in tree:
                    ownership.send(process, signal.SIGKILL)
        if self._run_mark:
            self._add_steps(self._run_mark, children, trees, ours)
        self._owners = {(process.pid, process.born): name for name, tree in trees.items() for process in tree}
        self._seen = dict.fromkeys(pids - self._foreign, _NO_OWNER) | {
            pid: name for (pid, _), name in self._owners.items()
        }
        self._note_foreign(children, ours)
        return trees

    def has_strays(self, leaders: Mapping[str, list[Child]]) -> bool:
        """Whether any descendant of ours may belong to none of these owners, so that a `scan` would find something.

        It reads only the processes that are new, which costs far less.
        """
        pids = set(procs.all_pids())
        self._foreign &= pids
        self._seen = {pid: owner for pid, owner in self._seen.items() if pid in pids}
        sessions = _sessions(leaders)
        for process in filter(
            None, map(procs.look, sorted(pids - self._foreign - self._seen.keys() - sessions.keys()))
        ):
            is_parent_foreign = process.parent in self._foreign or self._seen.get(process.parent) == _NO_OWNER
            if owner := sessions.get(process.session) or self._seen.get(process.parent):
                self._seen[process.pid] = owner
            elif process.state == "Z" or (is_parent_foreign and process.parent != self._pid):
                self._seen[process.pid] = _NO_OWNER
            else:
                return True
        return not {*self._seen.values()} <= {*leaders, _NO_OWNER}

    def _add_steps(
        self, run_mark: str, children: dict[int, list[Process]], trees: dict[str, list[Process]], ours: set[int]
    ) -> None:
        """Adds to `ours` whatever must be looked at again."""
        others = [each for family in children.values() for each in family if each.pid not in ours]
        launchers = {each.pid for each in others if each.name == self._job.step_daemon}
        for process in sorted(others, key=lambda each: (each.born, each.pid)):
            if process.pid in ours:
                continue
            mark = _mark_of(process)
            # A job that a task has submitted inherits its mark, and is not its step.
            is_ours = mark.startswith(run_mark) and procs.variable(process.pid, self._job.id_variable) == self._job.id
            owner = mark.rpartition("/")[2] if is_ours else None
            if owner := owner or self._owners.get((process.pid, process.born)):
                tree = procs.subtree(process, children)
                ours.update(each.pid for each in tree)
                if owner in trees:
                    trees[owner] += (each for each in tree if each.state != "Z")
        # What the daemon has only just started has no mark yet, and that of a blocked process was not read.
        ours.update(each.pid for each in others if each.is_blocked or launchers & {each.pid, each.parent})

    def _owner_of(self, process: Process) -> str | None:
        if known := self._owners.get((process.pid, process.born)):
            return known
        mark = _mark_of(process)
        return mark[len(self._mark) :] if mark.startswith(self._mark) else None

    def _note_foreign(self, children: dict[int, list[Process]], ours: set[int]) -> None:
        # One whose parent died during the scan may be ours, so it is looked at again.
        seen = self._foreign | {process.pid for family in children.values() for process in family} | {0}
        for parent, family in children.items():
            if parent in seen and parent not in ours:
                self._foreign.update(process.pid for process in family if process.pid not in ours)


def _sessions(leaders: Mapping[str, list[Child]]) -> dict[int, str]:
    return {child.pid: name for name, started in leaders.items() for child in started if child.has_group}


def _mark_of(process: Process) -> str:
    return "" if process.is_blocked else procs.variable(process.pid, MARK) or ""


def _first_start(leaders: Mapping[str, list[Child]], roots: list[Process]) -> tuple[int, int] | None:
    """The birth and id of the oldest leader. One that has ended counts as older than anything."""
    births = {root.pid: (root.born, root.pid) for root in roots}
    every = [child for started in leaders.values() for child in started]
    return min((births.get(child.pid, (0, 0)) if child.has_group else (0, 0) for child in every), default=None)


def handlers(tree: list[Process], number: int, script: str, sure_only: bool = False) -> list[Process]:
    """The processes that would act on a signal and not die of it. srun would pass it to those that do die of it."""
    sure, doubtful = list[Process](), list[Process]()
    is_trapped = re.search(rf"\btrap\b.*({signal.Signals(number).name[3:]}|\b{int(number)}\b)", script)
    for process in tree:
        found = re.search(rb"SigCgt:\s*(\w+)", procs.read(process.pid, "status"))
        caught = int(found[1], 16) if found else 0
        if caught >> (number - 1) & 1 and process.name not in STEP_COMMANDS:
            # A shell with an EXIT trap catches every fatal signal, only to die after running the trap.
            catches_all = process.name in _SHELLS and (caught >> (signal.SIGVTALRM - 1) & 1 or number == signal.SIGINT)
            # torchrun takes TERM and INT as the order to kill its workers.
            is_launcher = process.name in ("torchrun", "pt_elastic") and number in (signal.SIGTERM, signal.SIGINT)
            (doubtful if (catches_all and not is_trapped) or is_launcher else sure).append(process)
    return sure if sure or sure_only else doubtful


def has_open(tree: list[Process], paths: list[str], note: Note) -> bool:
    """Whether any of them has one of these files, or one in these folders, open for writing."""
    prefixes: tuple[str, ...] = ()
    for path in paths:
        note(path)
        prefixes += (os.path.realpath(path) + "/",)
    for link in (link for process in tree for link in glob.glob(f"/proc/{process.pid}/fd/*")):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and (os.readlink(link) + "/").startswith(prefixes):
                return True
    return False


def describe(tree: list[Process]) -> list[str]:
    lines, depth = [], dict[int, int]()
    for process in tree:
        depth[process.pid] = depth.get(process.parent, -1) + 1
        words = b"" if process.is_blocked else procs.read(process.pid, "cmdline")
        command = " ".join(words.decode(errors="replace").replace("\0", " ").split()) or process.name
        waits_in = procs.read(process.pid, "wchan").decode().strip("0") or "-"
        lines.append(f"{'  ' * depth[process.pid]}{process.pid} state {process.state} in {waits_in}: {command[:120]}")
    return lines
