"""What a laptop and a login node say to each other. Both ends are always of the same release.

The laptop makes one request at a time. Each ends in `Done` or `Failed`, and other messages may come before that.
"""

from dataclasses import field
from typing import Any, NamedTuple, Optional, Union

from ..base.io.records import Json
from ..base.structs import struct
from .codec import Code, Decoder, Record


class Stamp(NamedTuple):
    """What changes whenever a file does."""

    size: int
    modified: int
    changed: int


class FileKind(Code):
    """A link's content is the path that it names."""

    PLAIN = "plain"
    EXECUTABLE = "executable"
    LINK = "link"


class Origin(Code):
    """Where a file in the project's copy comes from."""

    SENT = "sent"
    ALTERED = "altered"  # it was sent, and has been changed there since
    RESULT = "result"  # it was sent, and a run there has written it since, as one of its outputs
    FOREIGN = "foreign"


@struct
class Terminal(Record):
    """The laptop's standard streams."""

    ttys: list[int]  # those of 0, 1 and 2 that are a terminal
    encoding: str
    is_interactive: bool = False  # every key is passed on as it is typed


@struct
class Hello(Record):
    """The first request."""

    TAG = "hello"

    project: str  # what tells it from other projects
    site_name: str
    site: Json  # its keys. Empty if it is as it was last time
    env: dict[str, str]
    terminal: Terminal


@struct
class Offer(Record):
    """Asks for the `Holdings`. From here until `Release`, no other command can send files."""

    TAG = "offer"

    sizes: dict[str, int]  # by each file's path in the project
    runs: list[str]  # the folders of the project's runs
    python: Optional[str] = None  # that `prepare` makes


@struct
class HeldFile(Record):
    """A file in the project's copy."""

    path: str
    origin: Origin
    size: int
    digest: str  # empty if its size shows that it is not what was offered
    source: Optional[Stamp] = None  # of the laptop's file, when the two were last the same
    is_named: bool = False


@struct
class Holdings(Record):
    """The files there that were sent or are offered, and what else decides whether they may change."""

    files: list[HeldFile]
    live_runs: list[str]
    prepared_by: Optional[str]  # the command that has succeeded since files last changed


@struct
class LocalFile(Record):
    """A file on the laptop."""

    path: str
    kind: FileKind
    stamp: Stamp
    is_named: bool = False  # by a command or a recipe, so a result depends on it


@struct
class Update(Record):
    """The `FilePart`s of the files to `put` follow. Nothing changes until the last has arrived."""

    TAG = "update"

    put: list[LocalFile]
    delete: list[str]
    same: list[LocalFile]  # that have other stamps than last time, and the same content as the copy
    folders: list[str]
    tracked: list[str]  # by git, for `code: git`
    commit: Optional[str]


@struct
class FilePart(Record):
    """Either way: the next bytes of a file."""

    TAG = "part"

    path: str
    is_last: bool
    trouble: str = ""  # why the file is to be thrown away


@struct
class Prepare(Record):
    """Run the site's `prepare`."""

    TAG = "prepare"

    command: str
    python: Optional[str] = None  # that it must make


@struct
class Release(Record):
    """Let other commands send files."""

    TAG = "release"


@struct
class AwaitEnd(Record):
    """Show a run's progress until it ends. Gives whether it was cancelled."""

    TAG = "await"

    run: str


@struct
class Command(Record):
    """Run outlast with these arguments. Gives its exit status."""

    TAG = "command"

    args: list[str]
    cwd: str
    bookmark: Optional[Json] = None  # the last, if an earlier connection was lost


@struct
class Query(Record):
    """For the Python interface: an attribute or a method of a run."""

    TAG = "query"

    run: str
    name: str
    arguments: Json = field(default_factory=dict)


@struct
class ListProducts(Record):
    """Gives the `Product`s of a run, or of one task."""

    TAG = "products"

    run: str
    task: Optional[str]
    only: dict[str, list[str]]


@struct
class Product(Record):
    """A file or a folder that a run has made, and where it belongs on the user's machine."""

    folder: str  # its recipe's
    path: str  # from there
    target: str
    host: str = ""  # on an SSH site


@struct
class Products(Record):
    """With what the user should know about them."""

    items: list[Product]
    notes: list[str]


@struct
class ListFiles(Record):
    """Gives the `RemoteFiles` of these products."""

    TAG = "list"

    products: list[Product]
    run_folder: str = ""  # on an SSH site, whose hosts may have a copy of their own


@struct
class RemoteFile(Record):
    """One file of a product."""

    path: str
    target: str
    stamp: Stamp
    kind: FileKind


@struct
class RemoteFiles(Record):
    """And the targets of the products that are not there."""

    files: list[RemoteFile]
    missing: list[str]


@struct
class ReadFiles(Record):
    """Asks for the `FilePart`s of these files, in this order."""

    TAG = "read"

    files: list[RemoteFile]


@struct
class Input(Record):
    """From the laptop: bytes of its standard input. None at all is its end."""

    TAG = "input"


@struct
class Interrupt(Record):
    """From the laptop: Ctrl-C."""

    TAG = "interrupt"


@struct
class Resize(Record):
    """From the laptop: its terminal's size."""

    TAG = "resize"

    columns: int
    lines: int


@struct
class OutputClosed(Record):
    """From the laptop: nobody reads this stream any more."""

    TAG = "closed"

    fd: int


@struct
class CodeWanted(Record):
    """From the host, before anything else: this release of outlast is not there yet."""

    TAG = "code_wanted"


@struct
class Welcome(Record):
    """From the host: outlast runs there."""

    TAG = "welcome"

    dir: str
    python: str  # its version
    node: str


@struct
class Output(Record):
    """From the host: bytes for one of the laptop's standard streams."""

    TAG = "output"

    fd: int


@struct
class InputWanted(Record):
    """From the host: the command reads its standard input."""

    TAG = "input_wanted"


@struct
class Bookmark(Record):
    """From the host: how far the command has come, so that it can go on from there over another connection."""

    TAG = "bookmark"

    data: Json


@struct
class Done(Record):
    """From the host: the request has been carried out."""

    TAG = "done"

    value: Any = None


@struct
class Failed(Record):
    """From the host: it has not, and the command is to end with this exit status."""

    TAG = "failed"

    problems: list[str]
    code: int


Request = Union[Hello, Offer, Update, Prepare, Release, AwaitEnd, Command, Query, ListProducts, ListFiles, ReadFiles]
FromTheLaptop = Union[Request, Input, Interrupt, Resize, OutputClosed]
FromTheHost = Union[CodeWanted, Welcome, Output, InputWanted, Bookmark, Done, Failed]
Message = Union[FromTheLaptop, FromTheHost, FilePart]
decode: Decoder[Message] = Decoder(Message)
