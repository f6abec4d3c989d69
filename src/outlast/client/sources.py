"""The kinds of work that `run` takes: recipes, a list of commands, a batch script, or a script's text."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.text import hide_exports, some_of
from ..protocol.plan import Filter, Site, Stage
from ..protocol.resources import Resources
from ..recipe.importers import commands, sbatch
from ..recipe.load import Recipes, build_stages, read_recipes
from ..recipe.sites import resolve_site
from ..rundir.folder import DEFAULT_PARENT, TRIAL_SUFFIX


@dataclass
class Invocation:
    """What a command or a program asked for. A run remembers its fields, under these names, for the next."""

    recipes: list[str] = field(default_factory=list)  # or one batch script
    commands: str | None = None
    folder: str | None = None
    on: str | None = None
    site_options: list[str] | None = None  # --option; None for those of the last run on this site
    cpus: int | None = None
    axes: Filter = field(default_factory=dict)
    only: Filter = field(default_factory=dict)
    redo: list[Filter] = field(default_factory=list)
    retry: Filter | None = None
    retries_rejects: bool = False
    limit: int | None = None  # rows, for a trial
    keep_going: bool = False
    stale: str | None = None
    options: Json = field(default_factory=dict)  # for all but recipes of our own
    cwd: str = field(default_factory=os.getcwd)
    script: str | None = None  # --script
    args: list[str] = field(default_factory=list)  # of a batch script


class WorkSource:
    """The work that was asked for, read but not yet fitted to a site.

    Its name, warnings and problems are in `recipes`, whatever its kind.
    """

    def __init__(self, request: Invocation) -> None:
        self.request, self.batch_script = request, _read_batch_script(request)
        self.recipes = read_recipes(request.recipes) if request.recipes and not self.batch_script else Recipes()
        if self.batch_script:
            self.recipes.names = [self.batch_script.name(request.site_options or ())]
        elif request.script is not None:
            self.recipes.names = [f"{commands.SCRIPT}-{sbatch.short_digest(request.script)}"]
        elif request.commands:
            stem = os.path.splitext(os.path.basename(request.commands))[0]
            self.recipes.names = ["commands" if request.commands == "-" else stem]

    @property
    def name(self) -> str:
        """Of its run."""
        return self.recipes.name + TRIAL_SUFFIX if self.request.limit else self.recipes.name

    @property
    def folder(self) -> str:
        return self.request.folder or os.path.join(DEFAULT_PARENT, self.name)

    def on(self, earlier: str | None) -> str | None:
        """The site's name, given that of the folder's last run. None stands for `local`."""
        return self.request.on or earlier or ("slurm" if self.batch_script else None)

    def site(self, on: str, home: str, options: Sequence[str]) -> Site:
        """A batch script takes --option as sbatch's command line, except where that is for ssh."""
        if self.batch_script and not resolve_site(on, {}, home).is_remote:
            sbatch.override(self.batch_script, options)
            if options and self.request.site_options is None and self.request.retry is None:
                self.batch_script.warnings.append(
                    f"An earlier --option keeps {' '.join(hide_exports(options))}. `--option=` undoes that."
                )
            options = ()
        return resolve_site(on, self.recipes.sites, home, self.request.cpus, options)

    def stages(self, site: Site, run_path: str, earlier_axes: Filter, shows_exports: bool) -> list[Stage]:
        request, recipes = self.request, self.recipes
        size, retries = Resources(**request.options.get("resources", {})), request.options.get("retries", 0)
        if self.batch_script:
            self.batch_script.shows_exports = shows_exports
            stage = sbatch.as_the_only_stage(self.batch_script, site, retries, request.cwd)
            recipes.problems.warnings += self.batch_script.warnings
            return [stage]
        if request.commands:
            return [commands.read_commands(request.commands, size, retries, request.cwd)]
        if request.script is not None:
            axes = {key: values for key, values in (earlier_axes | request.axes).items() if values}
            recipes.problems.warnings += (
                f"An earlier --set keeps {key} at {some_of(axes[key])}. `--set {key}=` undoes that."
                for key in (sorted(axes.keys() - request.axes.keys()) if request.axes else ())
            )
            return [commands.script_stage(request.script, axes, size, retries, request.cwd, site, recipes.problems)]
        if retries and not recipes.megatron:
            recipes.problems.include(
                "--retries goes with --commands, --script, a batch script or Megatron's recipes. "
                "For a recipe, set `retries` in the recipe."
            )
        options = request.options | {"run_folder": os.path.abspath(run_path)}
        return build_stages(recipes, site, request.axes, earlier_axes, options)


def _read_batch_script(request: Invocation) -> sbatch.Script | None:
    scripts = list(filter(sbatch.is_batch_script, request.recipes))
    if not scripts:
        return None
    if len(request.recipes) > 1:
        raise OutlastError(
            f"{scripts[0]} is a batch script, and one runs at a time. Its arguments go after --, as in "
            f"`outlast run {scripts[0]} -- ARGS`."
        )
    if request.axes:
        raise OutlastError("--set replaces an axis of a recipe. Change the script's --array, or use --only index=1,2.")
    if request.options.get("cpus"):
        raise OutlastError("--task-cpus does not go with a batch script. Use --option=--cpus-per-task=N.")
    return sbatch.read_script(scripts[0], request.args)
