"""What every part shares. Standard library and Python 3.9 only, since it travels with the agent."""
