"""This provider runs agents as containers on one Docker engine."""

import contextlib
import math
from collections.abc import Iterator

import docker
from docker import errors

from slacktide_acquirer.config import DockerTable, NodeSettings
from slacktide_acquirer.events import Listing
from slacktide_acquirer.providers import (
    JOIN_VARIABLE,
    InDoubt,
    ProviderError,
    agent_flags,
    last_words,
)

POOL_LABEL = "slacktide.pool"

_CPU_PERIOD_MICROSECONDS = 100_000


class DockerProvider:
    def __init__(self, table: DockerTable, node: NodeSettings, prefix: str, timeout: float) -> None:
        self._table = table
        self._node = node
        self._prefix = prefix
        self._timeout = math.ceil(timeout)

    def create(self, name: str, invite: str) -> None:
        table, node = self._table, self._node
        with self._engine() as engine:
            engine.containers.create(
                table.image,
                command=["agent", *agent_flags(name, node), *table.agent_args],
                name=name,
                hostname=name,
                labels={POOL_LABEL: self._prefix},
                environment={JOIN_VARIABLE: invite},
                network=table.network,
                volumes=list(table.volumes),
                # Tasks then run under other accounts, and cannot read the invite or the token.
                user="root",
                # To measure the memory that a task's processes share.
                cap_add=["SYS_PTRACE"],
                # Tasks run in it, and an image may have setuid programs.
                security_opt=["no-new-privileges"],
                # Not nano_cpus, which would rule out any later change of the quota.
                cpu_period=_CPU_PERIOD_MICROSECONDS,
                cpu_quota=node.cores and node.cores * _CPU_PERIOD_MICROSECONDS // 1000,
                mem_limit=node.memory,
            ).start()

    def delete(self, name: str) -> None:
        with self._engine() as engine, contextlib.suppress(errors.NotFound):
            container = engine.containers.get(name)
            if container.labels.get(POOL_LABEL) == self._prefix:
                container.remove(force=True, v=True)

    def list(self) -> Listing:
        names, stopped = set(), {}
        with self._engine() as engine:
            ours = {"label": f"{POOL_LABEL}={self._prefix}"}
            for container in engine.api.containers(all=True, filters=ours):
                # Its other names are those of links, like /other/alias.
                name = min(container["Names"], key=lambda name: name.count("/")).lstrip("/")
                names.add(name)
                if container["State"] in ("created", "exited", "dead"):
                    stopped[name] = f"{container['Status']}: {_last_output(engine, name)}"
        return Listing(frozenset(names), stopped)

    @contextlib.contextmanager
    def _engine(self) -> Iterator[docker.DockerClient]:
        try:
            with contextlib.closing(docker.from_env(timeout=self._timeout)) as engine:
                yield engine
        except errors.ImageNotFound:
            raise ProviderError(
                f"there is no image {self._table.image}: pull or build it"
            ) from None
        except errors.APIError as error:
            words = last_words(str(error.explanation or error).encode())
            raise ProviderError(f"the Docker engine refused: {words}") from None
        except errors.DockerException as error:
            raise ProviderError(
                f"cannot use the Docker engine ({error}): start it, or set DOCKER_HOST"
            ) from None
        except OSError as error:
            raise InDoubt(f"the Docker engine did not answer: {error}") from None


def _last_output(engine: docker.DockerClient, name: str) -> str:
    try:
        return last_words(engine.api.logs(name, tail=2))
    except errors.APIError:
        return "its log cannot be read"
