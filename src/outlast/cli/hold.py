from __future__ import annotations

import click

from ..client.steering import new_id
from ..protocol.requests import HoldRequest
from .shared import Filter, dir_option, json_option, only_option
from .steering import steer


@click.command()
@only_option
@dir_option
@json_option
def hold(only: Filter, folder: str | None, as_json: bool) -> None:
    """Start nothing new, and give idle nodes back. What is running goes on.

    \b
    Examples:
      outlast hold
      outlast hold --only stage=train
    """
    steer(folder, only, as_json, lambda session: HoldRequest(session, new_id(), only, is_held=True))
