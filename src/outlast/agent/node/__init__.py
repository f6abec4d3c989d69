"""What this node has: CPUs, memory, GPUs and scratch space."""
