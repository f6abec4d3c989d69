"""Programs that run on a node, and are no part of the agent's loop: for `doctor`, `shell` and SSH connections."""
