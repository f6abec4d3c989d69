"""Which ready task goes to which agent, and in what order. Obtaining the agents is the job of `provision`."""
