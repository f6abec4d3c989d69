"""Which ready task goes to which agent, and in what order. Obtaining the agents is the job of `provision`.

Large tasks go first. One that does not fit yet reserves its room on one agent, and smaller tasks fill the rest.
"""
