"""Variables in `env` and `wrap` that nothing sets. Taken as empty, they would turn $SCRATCH/results into /results."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..base.taskid import unset_in
from ..protocol.plan import Expansion, Site, Stage, full_params
from ..provenance.variables import is_set_for_tasks
from .stages import parameter_names


def complaints(stage: Stage, site: Site, found: Expansion | None) -> Iterator[str]:
    """What cannot be known here, such as an SSH host's variables, is left to the agent, which fails the task."""
    parameters = parameter_names(stage)
    if parameters is None and found:
        parameters = set(full_params(*next(iter(found.tasks()))))
    if parameters is None or site.is_remote:
        return
    known = parameters.union(os.environ)
    texts = [*(("env", text, name) for name, text in stage.env.items()), *(("wrap", word, "") for word in stage.wrap)]
    for key, text, defined in texts:
        for name in (each for each in unset_in(text, known) if not is_set_for_tasks(each, site.backend == "slurm")):
            remedy = f"Set it, or write ${{{name}:-}} if it may be empty or is set only on the nodes."
            yield f"{stage.at(key)}: ${name} is not set. {remedy}"
        known.add(defined)
