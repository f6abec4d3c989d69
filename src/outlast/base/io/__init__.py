"""Files on a filesystem that may fail or lag, and the checksummed lines that they hold.

Each process has one policy for a folder that fails. `base/io/retry.py` says which errors pass. The agent keeps what
it cannot write (`agent/backlog.py`), the coordinator stands still (`coordinator/storage.py`), and a watching command
tries again (`client/watcher.py`). Files are opened afresh after an error and written by position, so a write can be
repeated.
"""
