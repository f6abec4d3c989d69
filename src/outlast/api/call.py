"""Makes a call that an earlier release's `Executor` has submitted, and that may still be waiting in a live run."""

from __future__ import annotations

import base64
import os
import pickle
import sys
import traceback

import cloudpickle

EXCEPTION_MARK = "outlast-exception:"


def main() -> None:
    try:
        with open(os.environ["OUTLAST_INPUT"], "rb") as file:
            sys.path[:0] = pickle.load(file)
            function, args, kwargs = pickle.load(file)
        result = cloudpickle.dumps(function(*args, **kwargs))
    except BaseException as error:
        text = traceback.format_exc()
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        sys.stdout.flush()
        print(
            f"\n{EXCEPTION_MARK}{base64.b64encode(pickle.dumps((pickled, text))).decode()}\n{text}",
            end="",
            file=sys.stderr,
        )
        sys.exit(1)
    with open(os.environ["OUTLAST_OUTPUT"], "wb") as file:
        file.write(result)
