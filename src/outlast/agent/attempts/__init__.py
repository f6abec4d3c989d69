"""What one attempt has while it runs: its processes, log, metrics, source files and share of the node."""
