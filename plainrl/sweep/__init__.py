"""`plainrl sweep`: many runs of a script, on this machine or on Slurm."""
