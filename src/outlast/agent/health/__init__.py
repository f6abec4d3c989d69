"""Health checks of this node and its GPUs, and a drill's faults. The coordinator draws the conclusions."""
