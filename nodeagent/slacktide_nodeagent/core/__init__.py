"""This is the agent's core. Events go in and instructions come out, with no I/O and no clock."""
