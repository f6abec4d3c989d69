"""sbatch's options and their values, as they stand in a batch script or on its command line."""
