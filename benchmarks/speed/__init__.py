"""Slacktide's speed and size, beside other schedulers'. docs/figures.md has the results."""
