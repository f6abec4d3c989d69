"""Objects in S3 and other stores, through fsspec. Every error is an OSError, which `may_pass` if the store's may."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.io.records import Json
from ..base.io.retry import patiently
from ..base.text import shorten
from .extras import MissingExtraError
from .urls import Stamp

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")

PATIENCE = 20.0  # for one request. Callers wait longer, each in its own way
NO_ANSWER = "its store does not answer"
# A read that follows the last is twice as large, so a look at a file's head is cheap and reading it through is quick.
FIRST_READ, LARGEST_READ = 1 << 16, 8 << 20
_MOST_KEPT_ENDS = 64  # the first and last bytes of objects, which are read several times
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "sha",
    "md5",
    "LastModified",
    "last_modified",
    "Last-Modified",
    "mtime",
    "created",
)
_WITH_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "oss")
_EXTRAS = {"s3": "'outlast[s3]'", "s3a": "'outlast[s3]'", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
_LASTING = re.compile(r"Credential|Gated|Unauthorized|Token|Validation")  # in the name of an error's class
_PASSING_STATUSES = (408, 409, 412, 429)
_CLIENT_ERRORS = range(400, 500)
_LONGEST_ERROR = 300

_stamps: dict[str, Stamp] = {}  # as each object was last seen


def _store_of(url: str) -> tuple[Any, str]:
    """With the object's path there."""
    protocol = url.partition(":")[0]
    try:
        import fsspec

        store, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        remedy = f"Install it: pip install {_EXTRAS[protocol]}." if protocol in _EXTRAS else f"{error}."
        raise MissingExtraError(
            f"{protocol}:// needs fsspec's driver for it, which {sys.executable} lacks. {remedy}"
        ) from None
    except ValueError as error:
        raise MissingExtraError(f"fsspec has no driver for {url} ({error}). Check how the URL begins.") from None
    return store, path


@contextlib.contextmanager
def _as_os_errors(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        is_of_its_bucket = "bucket" in str(error).lower() and "exist" in str(error)
        raise FileNotFoundError(
            errno.ENOENT, f"there is no such {'bucket' if is_of_its_bucket else 'object'}", url
        ) from None
    except Exception as error:
        said = shorten(" ".join(str(error).split()) or type(error).__name__, _LONGEST_ERROR)
        if _is_lasting(error):
            raise OSError(errno.EACCES, f"{said.rstrip('.')}; check the credentials in the environment", url) from None
        raise OSError(errno.EREMOTEIO, f"{NO_ANSWER} ({said})", url) from None


def _is_lasting(error: BaseException) -> bool:
    holders = error, getattr(error, "response", None)
    statuses = [getattr(each, name, None) for each in holders for name in ("status", "status_code", "code")]
    is_refused = any(
        isinstance(each, int) and each in _CLIENT_ERRORS and each not in _PASSING_STATUSES for each in statuses
    )
    is_of_its_use = isinstance(
        error, (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, TypeError)
    )
    return is_refused or is_of_its_use or bool(_LASTING.search(type(error).__name__))


def _ask(url: str, request: Callable[[Any, str], T]) -> T:
    store, path = _store_of(url)

    def once() -> T:
        with _as_os_errors(url):
            return request(store, path)

    return patiently(once, PATIENCE)


def _stamp(info: Json) -> Stamp | None:
    """None if it says nothing of the version."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    digest = hashlib.sha256(str(version).strip('"').encode()).digest()
    return (
        None if version is None else (info["size"] or 0, int.from_bytes(digest[:6], "big"))
    )  # JSON holds these exactly


def stamp_of(url: str, as_listed: bool = False) -> Stamp:
    if not (as_listed and url in _stamps):
        info = _ask(url, lambda store, path: store.info(path))
        if info["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "it is a folder", url)
        if info.get("size") is None:
            raise OSError(errno.ESPIPE, "its store does not give its size, so it cannot be read by range", url)
        _stamps[url] = _stamp(info) or (info["size"], 0)
    return _stamps[url]


def list_objects(pattern: str) -> list[str]:
    """Those that match a glob; or else the one of that name, or all below it. It notes their versions."""
    magic = re.search(r"[*?[]", pattern)
    folder = pattern[: pattern.rindex("/", 0, magic.start())] if magic else pattern.rstrip("/")
    if not magic and not pattern.endswith("/"):
        with contextlib.suppress(FileNotFoundError):
            stamp_of(pattern)
            return [pattern]
    found = _ask(pattern, lambda store, path: (store.glob if magic else store.find)(path, detail=True))
    root, urls = _store_of(folder)[1].rstrip("/"), []
    for name, info in found.items():
        if info["type"] == "file" and not name.endswith("/"):
            urls.append(url := folder + name.removeprefix(root))
            _stamps.pop(url, None)
            _stamps.update({url: stamp} if (stamp := _stamp(info)) else {})
    return urls


def check_access(url: str) -> None:
    """Raises if no object could be there, as when its bucket is missing or our key is refused."""
    protocol, _, rest = url.partition("://")
    with contextlib.suppress(FileNotFoundError):
        _ask(url, lambda store, path: store.info(path))
        return
    bucket = f"{protocol}://{rest.partition('/')[0]}"
    if protocol in _WITH_BUCKETS and not _ask(bucket, lambda store, path: store.exists(path)):
        raise FileNotFoundError(errno.ENOENT, "there is no such bucket", bucket)


class _Object(io.RawIOBase):
    """Read by range. Whoever reads it must compare its stamp afterwards, to know that all was of one version."""

    def __init__(self, url: str) -> None:
        self.name, self._stamp = url, stamp_of(url, as_listed=True)
        self._size, self._position = self._stamp[0], 0
        self._block, self._block_at = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        target, start = memoryview(buffer), self._position
        if start >= self._size:
            return 0
        if not self._block_at <= start < self._block_at + len(self._block):
            self._fetch(start, len(target))
        data = memoryview(self._block)[start - self._block_at :][: len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, wanted: int) -> None:
        last_part = max(0, self._size - FIRST_READ)
        if start < FIRST_READ or start >= last_part:
            self._block_at = 0 if start < FIRST_READ else last_part
            self._block = _read_an_end(self.name, self._stamp, self._block_at)
            return
        follows = start == self._block_at + len(self._block)
        size = max(wanted, min(2 * len(self._block), LARGEST_READ) if follows else 0, FIRST_READ)
        self._block, self._block_at = _read(self.name, start, min(start + size, self._size)), start


@functools.lru_cache(_MOST_KEPT_ENDS)
def _read_an_end(url: str, stamp: Stamp, start: int) -> bytes:
    return _read(url, start, min(start + FIRST_READ, stamp[0]))


def _read(url: str, start: int, stop: int) -> bytes:
    data: bytes = _ask(url, lambda store, path: store.cat_file(path, start=start, end=stop))
    if len(data) != stop - start:
        raise OSError(errno.ESPIPE, "it has changed, or its store cannot be read by range", url)
    return data


def open_object(url: str) -> io.BufferedReader:
    return io.BufferedReader(_Object(url))


def upload(source: str, url: str, check_wanted: Callable[[], None]) -> None:
    """It appears whole or not at all, and only if `check_wanted` has not raised by the last moment."""
    store, path = _store_of(url)
    with _as_os_errors(url):
        draft = store.open(path, "wb", autocommit=False)
    try:
        with open(source, "rb") as file:
            while data := file.read(LARGEST_READ):
                check_wanted()
                with _as_os_errors(url):
                    draft.write(data)
        check_wanted()  # since some drivers commit as they close
        with _as_os_errors(url):
            draft.close()
        check_wanted()
        with _as_os_errors(url):
            draft.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            draft.closed = True  # or it would send what it has as soon as it is collected
        with contextlib.suppress(Exception):
            draft.discard()
        raise


def copy(url: str, to: str) -> None:
    _ask(url, lambda store, path: store.cp_file(path, _store_of(to)[1]))


def remove(url: str) -> None:
    _ask(url, lambda store, path: store.rm_file(path))
