"""What the command line and the Python API share: preparing a run, starting it, and following it."""
