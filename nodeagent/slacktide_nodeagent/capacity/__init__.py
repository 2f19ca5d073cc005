"""What the node has right now: cores, memory and network."""
