"""The Python interface. It drives the same detached coordinator as the command line."""
