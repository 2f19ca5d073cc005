"""Slacktide's speed and size, beside other schedulers'. docs/performance.md has the results."""
