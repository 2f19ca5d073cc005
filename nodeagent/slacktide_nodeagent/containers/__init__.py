"""This package runs tasks in Docker containers.

The agent decides whether a container may run, and gets its image. The keeper then starts a runner,
one process for each container, which does what the keeper says even while there is no agent.
"""
