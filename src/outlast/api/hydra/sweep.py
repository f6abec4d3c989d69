"""A Hydra sweep on an `Executor`."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.types import HydraContext, TaskFunction
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf, open_dict

from ...base.text import shorten
from ...provenance import variables
from ...recipe.expand.tasks import MAX_VALUE
from ..executor import Executor
from ..serialize.digests import Incidental
from . import application
from .job import Job

_log = logging.getLogger("outlast")


class Sweep:
    """A job is named by its overrides, and known by its configuration. So a `dir` that is given again resumes."""

    def __init__(
        self, settings: dict[str, Any], context: HydraContext, function: TaskFunction, config: DictConfig
    ) -> None:
        self._settings = {key: value for key, value in settings.items() if value is not None}
        if "initializer" in self._settings:
            self._settings["initializer"] = get_method(self._settings["initializer"])
        self._context, self._function, self._config = context, function, config
        self._occurrences = Counter[str]()
        self._this_sweep = "" if "dir" in self._settings else os.urandom(8).hex()  # so that no job is one from before

    def launch(self, jobs: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        setup_globals()
        hydra = self._config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        os.makedirs(str(hydra.sweep.dir), exist_ok=True)
        folder = self._settings.setdefault("dir", os.path.join(str(hydra.sweep.dir), ".outlast"))
        configs = [self._config_of(number, overrides) for number, overrides in enumerate(jobs, first)]
        _log.info("Launching %d jobs. To follow them: outlast status --dir %s", len(jobs), folder)
        with Executor(**self._settings) as executor:
            executor._calls.packer.prepare = application.importer_of(self._function)
            state = Singleton.get_state()
            futures = [
                self._submit(executor, overrides, config, state)
                for overrides, config in zip(jobs, configs, strict=True)
            ]
        return list(map(_returned, futures, configs))

    def _config_of(self, number: int, overrides: Sequence[str]) -> DictConfig:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def _submit(
        self, executor: Executor, overrides: Sequence[str], config: DictConfig, state: object
    ) -> Future[JobReturn]:
        words = " ".join(filter_overrides(overrides))
        _log.info("\t#%d : %s", config.hydra.job.num, words)
        self._occurrences[words] += 1
        name = words if words and self._occurrences[words] == 1 else f"{words} #{self._occurrences[words]}".strip()
        known_by = OmegaConf.to_yaml(_own_part(config)), OmegaConf.to_yaml(config.hydra.job.env_set), self._this_sweep
        texts = [*known_by[:2], *(f"${{oc.env:{each}}}" for each in config.hydra.job.env_copy)]
        names = [each for text in texts for each in variables.read_by_python(text) if not variables.is_incidental(each)]
        return executor.using(name=name, params=_parameters(overrides)).submit(
            Job(self._function), known_by, Incidental(self._context), Incidental(state), Incidental(config, names)
        )


def _parameters(overrides: Sequence[str]) -> dict[str, str]:
    """`+model.lr=0.1` gives model.lr the value 0.1, and `~db` gives db the value null."""
    parsed = OverridesParser.create().parse_overrides(list(filter_overrides(overrides)))
    values = {each.get_key_element().lstrip("+~"): None if each.is_delete() else each for each in parsed}
    return {key: shorten(_as_typed(each), MAX_VALUE) if each else "null" for key, each in values.items()}


def _as_typed(override: Override) -> str:
    """Without any quotes."""
    value = override.value()
    return value if isinstance(value, str) else (override.input_line or "").partition("=")[2]


def _own_part(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def _returned(future: Future[JobReturn], config: DictConfig) -> JobReturn:
    if (error := future.exception()) is None:
        return future.result()
    overrides, hydra = list(config.hydra.overrides.task), OmegaConf.masked_copy(config, ["hydra"])
    return JobReturn(overrides, _own_part(config), hydra, status=JobStatus.FAILED, _return_value=error)
