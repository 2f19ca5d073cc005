"""The parent of a node's tasks, which outlives the agent.

It is one thread and imports only the standard library, all of it at the start, so that it is safe
to fork from and survives an upgrade of the files under it. It touches no path that a task names.
"""
