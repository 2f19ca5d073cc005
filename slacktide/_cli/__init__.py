"""This package is the `slacktide` command."""
