"""`outlast fetch`: bringing what a run has made back from a login node or from SSH hosts."""
