"""The agent's decisions, with no socket, file or clock: events go in, instructions come out."""
