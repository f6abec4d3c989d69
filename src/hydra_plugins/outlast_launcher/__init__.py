"""`hydra/launcher=outlast`. Hydra imports this whenever any application starts, so the work is in `outlast.api`."""

# Annotations are not postponed here: Hydra loads this file in a way that breaks dataclasses with those.
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class OutlastLauncherConf:
    """The keywords of `outlast.Executor`, which checks them."""

    _target_: str = "hydra_plugins.outlast_launcher.OutlastLauncher"
    _convert_: str = "all"
    on: Any = None
    dir: Any = None
    reuse: bool = False
    initializer: Any = None  # its dotted name
    initargs: Any = None
    options: Any = None
    stale: str = "rerun"
    cpus: Any = None
    mem: Any = None
    gpus: Any = None
    nodes: Any = None
    time: Any = None
    max_mem: Any = None
    max_time: Any = None
    profile: Any = None
    retries: int = 0
    setup: Any = None
    env: Any = None
    wrap: Any = None
    stall: Any = None
    checkpoint: Any = None
    untracked: Any = None


ConfigStore.instance().store(group="hydra/launcher", name="outlast", node=OutlastLauncherConf, provider="outlast")


class OutlastLauncher(Launcher):
    """Runs each job of a sweep as a call."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from outlast.api.hydra.sweep import Sweep

        self._sweep = Sweep(self._settings, hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.launch(job_overrides, initial_job_idx)
