"""Processes on this host: finding, starting and signalling them."""
