"""This package holds what a process needs of its own machine: files, logging and timers."""
