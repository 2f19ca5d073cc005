"""Runs the command for `python -m slacktide`."""

from slacktide._cli.main import main

main()
