"""The options with which squeue, sacct and scancel pick jobs."""

from slacktide._slurm import cluster
from slacktide._slurm.options import Given, listed
from slacktide._slurm.values import parse_job_id, split_list


def read_selection(given: Given, ids: str, ended_after: float) -> cluster.JobSelection:
    return cluster.JobSelection(
        ids=[parse_job_id(text) for text in split_list(ids)],
        users=[cluster.login_name()] if "me" in given else listed(given.get("user", "")),
        names=listed(given.get("name", "")),
        partitions=listed(given.get("partition", "")),
        ended_after=ended_after,
    )
