"""The programs that stay alive on a node and make attempt after attempt. `agent/workers/pool.py` is their other end."""
