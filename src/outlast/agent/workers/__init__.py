"""Python processes that stay alive between attempts, as the agent manages them. `outlast.worker` is their code.

Only the agent knows of workers and services. They live in a warm slot. An idle one gives up its CPUs and is ended
when its GPUs or memory are needed (`agent/workers/pool.py`), so the core places calls and shards as it does any task.
A worker reports into the pipe that it prints to, which passes through any `wrap` and marks where each attempt's log
ends.

A service is not restarted under a task. Its end stops the attempts that relied on it, and the retry policy does the
rest. So there is one owner of retries, and no script goes on against a server that has lost its state.
"""
