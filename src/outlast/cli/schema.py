from __future__ import annotations

import json

import click

from ..recipe.syntax.grammar import json_schema


@click.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors.

    \b
    Example:
      outlast schema > outlast.schema.json
    """
    print(json.dumps(json_schema(), indent=1))
