"""A path may be a URL. Only then is `object_store` imported, and fsspec with it."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable
from typing import TypeVar

from ..base.io import retry

T = TypeVar("T")

OBJECTS_AT_ONCE = 16

Stamp = tuple[int, int]  # a size, and a file's time of change or a number for an object's version


def is_url(path: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]+://", path))


def holds_a_secret(path: str) -> bool:
    """As a URL with a password or a signature does."""
    return is_url(path) and bool(re.search(r"://[^/@]*:[^/@]*@|\?[^/]*=", path))


def resolved(folder: str, path: str) -> str:
    """As the user typed it, in a recipe in that folder."""
    path = re.sub(r"^(file|local)://", "", path)
    return path if is_url(path) else os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def open_bytes(path: str) -> io.BufferedReader:
    if not is_url(path):
        return open(path, "rb")
    from . import object_store

    return object_store.open_object(path)


def stamp_of(path: str, as_listed: bool = False) -> Stamp:
    """An object is not asked about again, if it is wanted `as_listed`."""
    if is_url(path):
        from . import object_store

        return object_store.stamp_of(path, as_listed)
    with open(path, "rb") as file:  # opening makes a network filesystem look again
        status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def exists(path: str) -> bool:
    """It raises when the filesystem or the store does not say."""
    if not is_url(path):
        return retry.exists(path)
    try:
        stamp_of(path)
    except FileNotFoundError:
        return False
    return True


def for_each(paths: list[str], look: Callable[[str], T]) -> list[T]:
    """Several objects at a time, since each request to a store takes long."""
    if len(paths) <= 1 or not any(map(is_url, paths)):
        return list(map(look, paths))
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(OBJECTS_AT_ONCE)
    try:
        return list(threads.map(look, paths))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
