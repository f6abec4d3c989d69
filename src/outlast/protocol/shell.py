"""What `outlast shell` tells the program that it starts on a node."""

from typing import Optional

from ..base.structs import struct
from .codec import Record
from .messages import Setup, StageSpec, StoreFile, TaskOrder
from .resources import Resources

ORDER = "order"  # its file, in a folder like an agent's
PASSED_ENV = "passed"  # beside it on an SSH host, until it has been read


@struct
class ShellOrder(Record):
    """All that an agent would be told for an attempt of the task."""

    setup: Setup
    spec: StageSpec
    size: Resources
    task: TaskOrder
    needs: Optional[StoreFile]
