"""Defines the columns that `top` shares with the listings."""

from slacktide._cli.output import Column, compact_size
from slacktide.results import JobStatus, NodeStatus
from slacktide.spec import TaskState

JOB_STATE: Column[JobStatus] = Column(
    "STATE", lambda job: "held" if job.held and not job.state.ended else job.state
)
JOB_DONE: Column[JobStatus] = Column(
    "DONE",
    lambda job: f"{job.counts.get(TaskState.SUCCEEDED, 0)}/{sum(job.counts.values())}",
    right=True,
)
NODE_MEMORY: Column[NodeStatus] = Column(
    "MEMORY",
    lambda node: f"{compact_size(node.used.memory_bytes)}/{compact_size(node.memory_bytes)}",
    right=True,
)
NODE_REASON: Column[NodeStatus] = Column(
    "REASON", lambda node: node.drain_reason or node.quarantine_reason, optional=True
)
