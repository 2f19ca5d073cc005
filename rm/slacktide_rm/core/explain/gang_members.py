"""This module picks the member of a gang that best explains how its task stands."""

from slacktide._protocol.messages import Hold
from slacktide_rm.core.attempts import gangs
from slacktide_rm.core.attempts.live import LiveAttempt
from slacktide_rm.core.cluster import Cluster
from slacktide_scheduler.model.resources import CORES


def telling_member(cluster: Cluster, first: LiveAttempt) -> LiveAttempt:
    """It is the one that the rest wait for, or else the first."""

    def weight(live: LiveAttempt) -> tuple[bool, ...]:
        attempt = live.attempt
        is_silent = cluster.members.lost_at.get(attempt.node) is not None
        if attempt.stop or first.command_is_over:
            return (is_silent,)
        free = cluster.scheduler.nodes.free(live.allocation.node, CORES)
        lacks_room = bool(attempt.holds) and free < attempt.millicores
        is_starting = live.is_peer and attempt.started_at is None
        return is_silent, lacks_room, Hold.SHRINK in attempt.holds, is_starting

    return max(gangs.unended(first), key=weight) if first.gang else first
