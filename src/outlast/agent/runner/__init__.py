"""Takes attempts from the queue to their report: starts them, enforces their limits, and says why each ended."""
