"""Hosts reached through the system's OpenSSH."""
