"""One job of a sweep, in its worker."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.types import TaskFunction
from omegaconf import DictConfig, open_dict

from ...base.process import procs
from ..serialize.digests import Incidental

_FLAGS = {"--config-path": "-cp", "--config-name": "-cn", "--config-dir": "-cd"}
_OF_THE_SWEEP = ("hydra.mode", "hydra.run.dir", "hydra.sweep.", "hydra.launcher", "hydra/launcher")
_POLL_EVERY = 0.1


class Job:
    """What a worker calls."""

    def __init__(self, function: TaskFunction) -> None:
        self._function = function

    def __call__(self, _known_by: object, context: Incidental, state: Incidental, config: Incidental) -> JobReturn:
        setup_globals()
        Singleton.set_state(state.value)
        with _as_a_single_run(config.value):
            result = run_job(self._function, config.value, "hydra.sweep.dir", "hydra.sweep.subdir", context.value)
            if result.status is not JobStatus.COMPLETED:  # so that it is a failed task, with a cause and `retries`
                raise result._return_value
        _wait_for_ranks()  # only now, since they may wait for this one to leave their process group
        return result


@contextlib.contextmanager
def _as_a_single_run(config: DictConfig) -> Iterator[None]:
    """Lightning starts its other ranks with `sys.argv`, which would be the whole sweep again."""
    argv, rank_variables = sys.argv[:], _rank_variables()
    with open_dict(config):
        config.hydra.run.dir = "${hydra.sweep.dir}/${hydra.sweep.subdir}"
    sys.argv[1:] = [*_config_flags(argv[1:]), *_overrides(config)]
    try:
        yield
    finally:
        sys.argv[:] = argv
        if _rank_variables() != rank_variables:  # the worker's next job must not take these ranks for its own
            _leave_process_group(rank_variables)


def _config_flags(words: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for long, short in _FLAGS.items():
        parser.add_argument(long, short, dest=long, nargs="?")
    return [f"{flag}={value}" for flag, value in vars(parser.parse_known_args(words)[0]).items() if value]


def _overrides(config: DictConfig) -> list[str]:
    hydra = config.hydra
    kept = [each for each in hydra.overrides.hydra if not each.lstrip("+~").startswith(_OF_THE_SWEEP)]
    folders = {"dir": os.path.abspath(hydra.sweep.dir), "subdir": str(hydra.sweep.subdir)}
    own = [f"hydra.sweep.{key}={json.dumps(path, ensure_ascii=False)}" for key, path in folders.items()]
    own += ["hydra.mode=RUN", f"hydra.job.num={hydra.job.num}", f"hydra.job.id={hydra.job.id}"]
    return [*hydra.overrides.task, *kept, *own]


def _rank_variables() -> dict[str, str | None]:
    names = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return {name: os.environ.get(name) for name in names}


def _wait_for_ranks() -> None:
    """They may still be writing, and would be killed with the worker."""
    while _has_ranks():
        time.sleep(_POLL_EVERY)


def _has_ranks() -> bool:
    children = procs.children_by_parent(procs.all_pids()).get(os.getpid(), ())
    living = (child for child in children if child.state != "Z")
    return any(b"hydra.mode=RUN" in procs.read(child.pid, "cmdline") for child in living)


def _leave_process_group(variables: dict[str, str | None]) -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value is not None else {})
