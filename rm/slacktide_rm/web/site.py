"""What the web side is given by the server that leads."""

from dataclasses import dataclass, field

from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.access.tokens import Tokens
from slacktide_rm.monitoring.monitor import Monitor
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.cluster import ClusterService
from slacktide_rm.services.jobs import JobsService
from slacktide_rm.web.series import UsedCores
from slacktide_rm.web.sessions import LINK_SECONDS, SESSION_SECONDS, StandIns


@dataclass(slots=True)
class Site:
    runtime: Runtime
    tokens: Tokens
    tls: ServerIdentity
    jobs: JobsService
    cluster: ClusterService
    monitor: Monitor
    links: StandIns = field(init=False)
    sessions: StandIns = field(init=False)
    used: UsedCores = field(default_factory=UsedCores)

    def __post_init__(self) -> None:
        self.links = StandIns(LINK_SECONDS, self.runtime.now)
        self.sessions = StandIns(SESSION_SECONDS, self.runtime.now)
