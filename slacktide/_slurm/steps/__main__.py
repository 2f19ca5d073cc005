"""This is the program of a runner."""

from slacktide._slurm.steps.runner import main

main()
