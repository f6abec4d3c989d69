"""Small programs that bring a task's shard or code to the node before it starts, or check its output afterwards."""
