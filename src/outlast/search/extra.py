"""Whether the `search` extra is installed. Importing it would take a second."""

from __future__ import annotations

import importlib.util
import sys

from ..protocol.search import Search


def why_unavailable(search: Search) -> str | None:
    for module in ("optuna", "scipy") if search.sampler == "sobol" else ("optuna",):
        if importlib.util.find_spec(module) is None:
            return (
                f"this needs {module}, which {sys.executable} lacks. "
                "Install the `search` extra: pip install 'outlast[search]'."
            )
    return None
