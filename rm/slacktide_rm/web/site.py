"""The site is what the server that leads gives to its web side."""

from dataclasses import dataclass, field

from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.access.tokens import Tokens
from slacktide_rm.monitoring.monitor import Monitor
from slacktide_rm.runtime import Runtime
from slacktide_rm.services.cluster import ClusterService
from slacktide_rm.services.jobs import JobsService
from slacktide_rm.web.sampling import Sampler
from slacktide_rm.web.sessions import LINK_SECONDS, SESSION_SECONDS, ShortLivedSecrets


@dataclass(slots=True)
class Site:
    runtime: Runtime
    tokens: Tokens
    tls: ServerIdentity
    jobs: JobsService
    cluster: ClusterService
    monitor: Monitor
    links: ShortLivedSecrets = field(init=False)
    sessions: ShortLivedSecrets = field(init=False)
    sampler: Sampler = field(init=False)

    def __post_init__(self) -> None:
        self.sampler = Sampler(self.runtime)
        self.links = ShortLivedSecrets(LINK_SECONDS, self.runtime.now)
        self.sessions = ShortLivedSecrets(SESSION_SECONDS, self.runtime.now)
