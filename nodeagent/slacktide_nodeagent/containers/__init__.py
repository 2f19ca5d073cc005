"""This package runs tasks in containers, with Docker or Apptainer.

The agent decides whether a container may run, and gets its image. Under Apptainer the task is
then an ordinary process. For Docker the keeper starts a runner, one process for each container,
which does what the keeper says even while there is no agent.
"""
