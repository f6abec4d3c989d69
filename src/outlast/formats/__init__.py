"""Rows and text in and out of users' files, for tables and shards alike. It travels with the agent."""
