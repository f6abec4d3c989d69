"""Python processes that stay alive between attempts, as the agent manages them. `outlast.worker` is their code."""
