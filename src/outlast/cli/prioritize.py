from __future__ import annotations

import click

from ..base.errors import OutlastError
from ..client.steering import new_id
from ..protocol.requests import PrioritizeRequest
from .shared import Filter, dir_option, json_option, only_option
from .steering import steer


@click.command()
@only_option
@dir_option
@json_option
def prioritize(only: Filter, folder: str | None, as_json: bool) -> None:
    """Start some tasks next, with what they need. Nothing is stopped for them.

    \b
    Examples:
      outlast prioritize --only lr=3e-4
    """
    if not only:
        raise OutlastError("Say which tasks should start next, as in `outlast prioritize --only lr=3e-4`.")
    steer(folder, only, as_json, lambda session: PrioritizeRequest(session, new_id(), only))
