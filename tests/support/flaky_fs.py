"""A filesystem that errs or hangs on demand, as NFS does while its server is away. It needs root and FUSE.

A call that hangs here cannot be killed either, so it shows what state D does.
"""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HANG = "HANG"
_ONLY_FOR_WRITES = ("EROFS", "ENOSPC")
_STAT = ["st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_ino", "st_atime", "st_mtime", "st_ctime"]


class FlakyFs:
    """`disk` has the same files, and never fails."""

    def __init__(self, mount):
        self.mount, self._private = Path(mount), Path(tempfile.mkdtemp(prefix="outlast-flaky-"))
        self.disk, self._mood = self._private / "disk", self._private / "mood"

    def __enter__(self):
        self.mount.mkdir(parents=True, exist_ok=True)
        self.disk.mkdir()
        self.mend()
        argv = [sys.executable, __file__, self.disk, self.mount, self._mood]
        self._server = subprocess.Popen(["setpriv", "--pdeathsig=KILL", *argv])
        while not self.mount.is_mount():
            assert self._server.poll() is None, "the flaky filesystem could not be mounted"
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        self.mend()
        subprocess.run(["umount", "--lazy", self.mount], check=True)
        self._server.kill()
        self._server.wait()
        shutil.rmtree(self._private, ignore_errors=True)

    def fail(self, how):
        """`how` is HANG, or the name of an error."""
        self._mood.with_suffix(".new").write_text(how)
        self._mood.with_suffix(".new").replace(self._mood)

    def mend(self):
        self.fail("")

    @contextlib.contextmanager
    def failing(self, how):
        self.fail(how)
        try:
            yield
        finally:
            self.mend()


def _serve(disk, mount, mood):
    import fuse

    def readdir(path, _):
        return [".", "..", *os.listdir(path)]

    def getattr_(path, handle=None):
        found = os.fstat(handle) if handle else os.lstat(path)
        return {key: getattr(found, key) for key in _STAT}

    def statfs(path):
        found = os.statvfs(path)
        return {key: getattr(found, key) for key in ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail")}

    reads = {
        "getattr": getattr_,
        "readdir": readdir,
        "readlink": os.readlink,
        "statfs": statfs,
        "open": lambda path, flags: os.open(path, flags & ~os.O_APPEND),
        "read": lambda _, size, offset, handle: os.pread(handle, size, offset),
    }
    writes = {
        "create": lambda path, mode: os.open(path, os.O_RDWR | os.O_CREAT, mode),
        "write": lambda _, data, offset, handle: os.pwrite(handle, data, offset),
        "truncate": lambda path, size, handle=None: os.truncate(handle or path, size),
        "rename": lambda path, new: os.rename(path, disk + new),
        "link": lambda path, old: os.link(disk + old, path),
        "symlink": lambda path, target: os.symlink(target, path),
        "utimens": os.utime,
        **{name: getattr(os, name) for name in ("mkdir", "rmdir", "unlink", "chmod")},
    }

    class Server(fuse.Operations):
        def __call__(self, name, path, *arguments):
            if name == "release":
                return os.close(*arguments)
            if name not in reads and name not in writes:
                return super().__call__(name, path, *arguments)
            while (how := mood.read_text()) == HANG:
                time.sleep(0.1)
            if how and (name in writes or how not in _ONLY_FOR_WRITES):
                raise fuse.FuseOSError(getattr(errno, how))
            return (reads.get(name) or writes[name])(disk + (path or ""), *arguments)

    os.umask(0)
    uncached = {"direct_io": True, "attr_timeout": 0, "entry_timeout": 0}
    fuse.FUSE(Server(), mount, foreground=True, use_ino=True, hard_remove=True, **uncached)


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
