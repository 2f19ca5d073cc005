"""A job token lets the tasks of a managed job reach that job's program, and nothing else.

The secret is part of the job's environment, so it is as durable as the job, and ends with it.
"""

import re
import secrets

from slacktide._rpc.job_variables import TOKEN_VARIABLE
from slacktide_rm.core.cluster import Cluster

_TOKEN = re.compile(r"([0-9]{1,19})\.([0-9a-f]{40})")


def new_secret() -> str:
    return secrets.token_hex(20)


def job_of(cluster: Cluster, token: str) -> int | None:
    if not (parts := _TOKEN.fullmatch(token)):
        return None
    manager = cluster.jobs.managers.get(int(parts[1]))
    if manager is None or not manager.record.managed:
        return None
    matches = secrets.compare_digest(manager.spec.env.get(TOKEN_VARIABLE, ""), parts[2])
    return manager.record.id if matches else None
