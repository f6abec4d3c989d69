"""What the screen asks for, and what it is given. Both may cross an ssh connection, so they are plain records."""

from dataclasses import field

from ..base.structs import struct
from ..protocol.codec import Code, Record


class Page(Code):
    """What fills the screen. The last three are about the selected task."""

    TASKS = "tasks"
    NODES = "nodes"
    RUNS = "runs"
    LOG = "log"
    CURVES = "curves"
    WHY = "why"

    @property
    def is_a_list(self) -> bool:
        return self in (Page.TASKS, Page.NODES, Page.RUNS)


@struct
class View(Record):
    """What the user is looking at."""

    folder: str
    page: Page = Page.TASKS
    search: str = ""
    selected: str | None = None  # the key of a row. None stays on the first, whichever that becomes
    move: int = 0  # rows from there
    height: int = 20  # rows that fit


@struct
class Row(Record):
    """One line of a list."""

    key: str
    state: str
    cells: list[str]


@struct
class Plot(Record):
    """One metric's curve."""

    metric: str
    points: list[list[float]]


@struct
class Picture(Record):
    """Only as much as fits on the screen, however large the run is. Its text holds no control characters."""

    folder: str = ""
    header: list[str] = field(default_factory=list)
    is_live: bool = False
    is_held: bool = False
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    selected: str | None = None
    place: int = 0  # of the selected row, among all
    total: int = 0
    task: str | None = None  # the id of the selected task
    task_flags: list[str] | None = None  # that choose that task and no other, if any do
    text: str = ""
    plots: list[Plot] = field(default_factory=list)
