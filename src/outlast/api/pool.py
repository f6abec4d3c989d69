"""Commands added one by one, from Python, to a run that stays open for more."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType

from ..base.errors import OutlastError
from ..base.taskid import format_id, params_of
from ..protocol.plan import Stage, TaskDetails, with_setup
from ..provenance.variables import read_by_shell
from ..recipe.importers.commands import STAGE, command_details, command_id
from ..recipe.syntax.fields import MAX_TEXT
from ..recipe.syntax.grammar import check_name
from ..report.plain import status_lines
from ..report.progress import say
from ..rundir.folder import DEFAULT_PARENT
from . import keywords
from .keywords import Keys, Lines
from .open_run import OpenRun, Ticket, earlier_site
from .run import Path, Task

Callback = Callable[[Task], object]


class _Command(Ticket):
    """One task of a pool."""

    def __init__(self, task: Task, details: TaskDetails, on_done: Callback | None) -> None:
        super().__init__(task.id, details)
        self.task, self._on_done = task, on_done
        self.has_ended = self.has_callback_failed = False

    @property
    def is_ok(self) -> bool:
        return not self.has_callback_failed and self.task.state == "succeeded"

    def taken_in(self, number: int | None) -> None:
        self.number = self.task._number = number

    def ended(self) -> None:
        try:
            if self._on_done and self.task.state in ("succeeded", "failed", "skipped"):
                self._on_done(self.task)
        except BaseException:
            self.has_callback_failed = True
            say(f"on_done of {self.id} raised:\n{traceback.format_exc()}")
        self.has_ended = True


class Pool:
    """Runs commands on a site. Leaving the `with` block waits for them all, and so does the program's end.

    Failures show in `ok` and on stderr, not as exceptions. The same program with the same `dir` resumes: a command
    that has succeeded there, known by its `name` or else its text, does not run again unless it is stale.
    Without `dir` it starts afresh.
    """

    def __init__(
        self,
        on: str | None = None,
        dir: Path | None = None,
        *,
        cpus: int | None = None,
        options: Lines | None = None,
        stale: str = "rerun",
    ) -> None:
        stale = keywords.answer_for("Pool", stale)
        path = os.fspath(dir) if dir else os.path.join(DEFAULT_PARENT, f"pool-{os.urandom(4).hex()}")
        earlier = earlier_site(path)
        site = keywords.site_for("Pool", on or earlier, cpus, options)
        self._stage, self._sizes = Stage(STAGE, tasks={}, folder=os.getcwd()), keywords.Sizes(site)
        self._lock = threading.Lock()
        self._commands: dict[str, _Command] = {}
        self._unproven: deque[_Command] = deque()  # from the first that is not known to have ended well
        self._ids_by_name: dict[str, list[str]] = {}
        self._occurrences = Counter[tuple[str, str, str]]()
        self._run = OpenRun(path, on or earlier, site, self._stage, stale, self.close)
        self.dir = self._run.folder.path

    def add(
        self,
        command: str | Sequence[Path],
        name: str | None = None,
        cpus: int | None = None,
        mem: str | None = None,
        gpus: float | None = None,
        profile: str | None = None,
        host: str | None = None,
        retries: int = 0,
        needs: Task | Iterable[Task | str] | str = (),
        on_done: Callback | None = None,
        time: str | None = None,
        *,
        stage: str = STAGE,
        nodes: int | None = None,
        max_mem: str | None = None,
        max_time: str | None = None,
        setup: Lines | None = None,
        env: Keys | None = None,
        wrap: Sequence[Path] | None = None,
        stall: str | Keys | None = None,
        checkpoint: Keys | None = None,
        untracked: Lines | None = None,
        params: Keys | None = None,
    ) -> Task:
        """Add a bash command, or a list of arguments. This may be called at any time, from `on_done` too.

        `needs` are tasks of this pool, or their names. `on_done` is called once, on the pool's thread, when the
        task has succeeded, failed or been skipped, also if it succeeded in an earlier run. `params` are its columns in
        `outlast results`, and keys for --only.
        """
        text = command if isinstance(command, str) else shlex.join(map(str, command))
        if not text.strip() or "\0" in text or len(text.encode(errors="replace")) > MAX_TEXT:
            raise OutlastError(f"add: a command must be text, not empty, and at most {MAX_TEXT:,} bytes.")
        if complaint := check_name(stage := str(stage)):
            raise OutlastError(f"add: stage: {complaint}")
        size = {"cpus": cpus, "mem": mem, "gpus": gpus, "nodes": nodes, "time": time, "host": host, "profile": profile}
        more = {"setup": setup, "env": env, "wrap": wrap, "stall": stall, "checkpoint": checkpoint, "retries": retries}
        details = self._details(text, size | more | {"max_mem": max_mem, "max_time": max_time, "untracked": untracked})
        if columns := keywords.columns_for("add", params):
            details["columns"] = columns
            _check_not_used(columns, details["run"], env)
        setting = _setting_digest(setup, env, wrap)
        needed = [needs] if isinstance(needs, Task | str) else list(needs)
        with self._lock:
            if after := [self._id_of(need, stage) for need in needed]:
                details["after"] = list(dict.fromkeys(after))
            known_by = self._unnamed_params(stage, text, setting) if name is None else {"name": str(name)}
            task = Task(self._run.records, format_id(stage, known_by))
            if task.id in self._commands:
                raise OutlastError(f"add: there is already a task {task.id}. Give each its own name.")
            self._run.add(added := _Command(task, details, on_done))
            self._commands[task.id] = added
            self._unproven.append(added)
            if name is not None:
                self._ids_by_name.setdefault(str(name), []).append(task.id)
        return task

    @property
    def tasks(self) -> list[Task]:
        with self._lock:
            return [command.task for command in self._commands.values()]

    @property
    def ok(self) -> bool:
        """Whether every task added so far has succeeded, no `on_done` has raised, and no result went stale."""
        with self._lock:
            while self._unproven and self._unproven[0].has_ended and self._unproven[0].is_ok:
                self._unproven.popleft()
            return not self._run.has_stale_results and all(each.is_ok for each in self._unproven)

    def wait(self) -> bool:
        """Wait for the tasks added so far, and any that their `on_done` adds. Returns `ok`."""
        self._run.wait()
        return self.ok

    def close(self) -> None:
        """Wait for every task, then give the nodes back. Raises OutlastError if the site refused the work."""
        summary = self._run.close()
        if summary and summary.state != "succeeded":
            say("\n".join(status_lines(summary, f" --dir {shlex.quote(self._run.folder.shown)}", with_notes=False)))

    def cancel(self) -> None:
        """Stop every task, and give the nodes back."""
        self._run.cancel()

    def __enter__(self) -> Pool:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.cancel()
        self.close()

    def _details(self, text: str, given: Keys) -> TaskDetails:
        keys = keywords.read("add", given)
        size, has_task_dir = self._sizes.take("add", keys, self._stage), keywords.needs_a_task_dir(keys)
        details = command_details(with_setup(keys.pop("setup", ""), text))
        details.update({"resources": size.to_json(), "retries": keys.pop("retries", 0)})
        if has_task_dir:
            details["task_dir"] = True
        if keys:
            details["spec"] = json.dumps(keys)
        return details

    def _unnamed_params(self, stage: str, text: str, setting: str) -> dict[str, str]:
        """Such a command is known by its text and setting, and by how often those have been added."""
        self._occurrences[stage, text, setting] += 1
        params = params_of(command_id(text, self._occurrences[stage, text, setting]))
        return params | {"with": setting} if setting else params

    def _id_of(self, need: Task | str, stage: str) -> str:
        """A name is looked for in the task's own stage first."""
        task_id = format_id(stage, {"name": need}) if isinstance(need, str) else need.id
        if task_id in self._commands:
            return task_id
        others = self._ids_by_name.get(need, []) if isinstance(need, str) else []
        if len(others) > 1:
            raise OutlastError(f'add: `needs` names "{need}", which several stages have. Give the task itself.')
        if not others:
            raise OutlastError(f"add: `needs` names {task_id}, which is not in this pool. Add that first.")
        return others[0]


def _check_not_used(columns: dict[str, str], script: str, env: Keys | None) -> None:
    """A recipe's parameters are variables, so it is easy to take these for such. They would be empty."""
    for name in set(columns).intersection(read_by_shell(script)).difference(os.environ, env or ()):
        raise OutlastError(f"add: the command reads ${name}, but `params` only describe a task. Give it in `env` too.")


def _setting_digest(setup: Lines | None, env: Keys | None, wrap: Sequence[Path] | None) -> str:
    """It tells apart commands of one text. It is empty for a command that has none of these."""
    if not (setup or env or wrap):
        return ""
    keys = keywords.read("add", {"setup": setup, "env": env, "wrap": wrap})
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:12]
