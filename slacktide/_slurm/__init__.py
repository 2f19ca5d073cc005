"""These are Slurm's commands, as clients of a Slacktide server. See docs/recipes/slurm.md."""

COMMANDS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
CLUSTER_NAME = "slacktide"
# The release whose output the commands copy.
SLURM_VERSION = "22.05.8"
