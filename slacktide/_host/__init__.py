"""What a Slacktide process needs of its own machine: files, logging and timers."""
