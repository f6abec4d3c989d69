"""The programs that stay alive on a node and make attempt after attempt. `agent/workers.py` is their other end."""
