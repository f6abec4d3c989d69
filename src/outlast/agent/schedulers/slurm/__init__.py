"""A Slurm job as its node sees it. No other part of the agent names Slurm's variables."""
