"""A `concurrent.futures.Executor` whose calls are tasks."""

from __future__ import annotations

import concurrent.futures
import copy
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from ..base.errors import OutlastError, did_you_mean
from ..protocol.body import Calls
from ..protocol.plan import Stage, TaskDetails
from ..protocol.programs import python_command
from ..protocol.worker import ONCE, REUSE
from ..recipe.importers.commands import STAGE
from ..rundir.folder import DEFAULT_PARENT, RunFolder
from . import keywords
from .calls import CallBook
from .keywords import Keys, Lines
from .open_run import earlier_site
from .run import Path
from .serialize.packing import CallArguments, unwrapped

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs functions, lambdas too, on a site. The keywords from `cpus` on are a stage's, for each call.

    Each call is a new process, unless workers are kept with `reuse`. A call whose node is lost runs again elsewhere.
    Nodes need this same Python and its packages, at the same path. Without `dir`, nothing is left after shutdown.
    """

    def __init__(
        self,
        on: str | None = None,
        dir: Path | None = None,
        *,
        reuse: bool = False,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        options: Lines | None = None,
        stale: str = "rerun",
        cpus: int | None = None,
        mem: str | None = None,
        gpus: float | None = None,
        nodes: int | None = None,
        time: str | None = None,
        max_mem: str | None = None,
        max_time: str | None = None,
        profile: str | None = None,
        retries: int = 0,
        setup: Lines | None = None,
        env: Keys | None = None,
        wrap: Sequence[Path] | None = None,
        stall: str | Keys | None = None,
        checkpoint: Keys | None = None,
        untracked: Lines | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        path = os.fspath(dir) if dir else os.path.join(DEFAULT_PARENT, "executors", os.urandom(4).hex())
        stale = keywords.answer_for("Executor", stale)
        if os.path.exists(RunFolder(path).marker):
            RunFolder(path).check_is_private()
        earlier = earlier_site(path)
        site = keywords.site_for("Executor", on or earlier, None, options)
        self._given: dict[str, object] = {
            "cpus": cpus,
            "mem": mem,
            "gpus": gpus,
            "nodes": nodes,
            "time": time,
            "profile": profile,
        }
        self._given |= {"max_mem": max_mem, "max_time": max_time, "retries": retries, "setup": setup, "env": env}
        self._given |= {"wrap": wrap, "stall": stall, "checkpoint": checkpoint, "untracked": untracked}
        keys, self._sizes = keywords.read("Executor", self._given), keywords.Sizes(site)
        worker = [*python_command(sys.executable, "outlast.api.call_worker", isolated=False), REUSE if reuse else ONCE]
        stage = Stage(STAGE, tasks={}, folder=os.getcwd(), body=Calls(worker, bool(reuse), is_kept=bool(dir)))
        stage.resources = self._sizes.take("Executor", keys, stage)
        self._stage = stage = dataclasses.replace(stage, task_dir=keywords.needs_a_task_dir(keys), **keys)
        self._details: TaskDetails = {}
        self._name: str | None = None
        self._is_a_view = False
        with_its_args = (initializer, tuple(initargs)) if initializer else None
        self._calls = CallBook(path, not dir, on or earlier, site, stage, stale, with_its_args)

    def using(self, name: str | None = None, *, params: Keys | None = None, **keys: Any) -> Executor:
        """A view of this executor whose calls have these keywords otherwise, or this name.

        With `dir`, a named call that has succeeded is not made again, unless it is given something else or is stale.
        `params` are its columns in `outlast results`, and keys for --only.
        """
        for key in keys.keys() - self._given.keys():
            raise OutlastError(f'using: "{key}" is not a keyword of one call. {did_you_mean(key, self._given)}')
        view = copy.copy(self)
        view._is_a_view, view._name = True, self._name if name is None else str(name)
        if keys:
            view._given = {**self._given, **keys}
            view._details = self._details_for(view._given)
        if columns := self._details.get("columns", {}) | keywords.columns_for("using", params):
            view._details = view._details | TaskDetails(columns=columns)
        return view

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        function, given, named = unwrapped(fn, args, kwargs)
        return self._calls.submit(self._details, self._name, function, CallArguments([given], named, False))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        """Each `chunksize` items are one call. Those of a view with a name are called NAME-0, NAME-1 and so on."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        items = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(items, chunksize)), [])
        submitter = _Chunks(self)
        return submitter.flattened(submitter.map(fn, itertools.count(), chunks, timeout=timeout, **more))

    def stop(self, future: Future[Any]) -> None:
        """End a call, even one that is running. Unless it was done, it is `pruned`, and its future raises TaskError."""
        self._calls.stop(future)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard library. On a view from `using`, it does nothing."""
        if not self._is_a_view:
            self._calls.shut_down(wait, cancel_futures)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        is_cancelled = kind is not None and kind.__module__ == "asyncio.exceptions" and not issubclass(kind, Exception)
        if (isinstance(error, KeyboardInterrupt) or is_cancelled) and not self._is_a_view:  # asyncio's form of Ctrl-C
            self._calls.run.cancel()
        self.shutdown()

    def _details_for(self, given: Keys) -> TaskDetails:
        keys, usual = keywords.read("using", given), Stage("")
        size = self._sizes.take("using", keys, self._stage)
        details = TaskDetails(
            resources=size.to_json(), retries=keys.get("retries", 0), task_dir=keywords.needs_a_task_dir(keys)
        )
        spec = {
            key: keys.get(key, getattr(usual, key))
            for key in ("setup", "env", "wrap", "stall", "checkpoint", "untracked")
        }
        if differing := {key: value for key, value in spec.items() if value != getattr(self._stage, key)}:
            details["spec"] = json.dumps(differing)
        return details


class _Chunks(concurrent.futures.Executor):
    """Submits the chunks of one `map`, so that the standard library does the waiting and the cancelling."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def flattened(self, chunks: Iterator[Any]) -> Iterator[Any]:
        """A method, so that this object lives on. With `buffersize`, Python stops submitting once it has gone."""
        for chunk in chunks:
            yield from chunk

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        executor, (number, chunk) = self._executor, args
        name = None if executor._name is None else f"{executor._name}-{number}"
        function, first, named = unwrapped(fn, (), {})
        return executor._calls.submit(
            executor._details, name, function, CallArguments([first + each for each in chunk], named, True)
        )
