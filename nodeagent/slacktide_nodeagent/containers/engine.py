"""These are the calls to the Docker engine. Each blocks, and the SDK is slow to import."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus

import docker
from docker.errors import APIError, DockerException, NotFound
from urllib3.exceptions import HTTPError

from slacktide.errors import Refused
from slacktide_nodeagent.containers.plan import ATTEMPT_LABEL, NODE_LABEL

# The SDK lets through the errors of requests, which are OSErrors, and those of urllib3.
ERRORS = (DockerException, OSError, HTTPError)
_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def connected() -> Iterator[docker.DockerClient]:
    """Raises Refused for whatever the engine fails to do."""
    try:
        engine = docker.from_env(timeout=_TIMEOUT_SECONDS)
    except ERRORS as error:
        raise Refused(
            f"the node cannot reach a Docker engine ({cause_of(error)}); submit without --image, "
            "or ask the node's operator to start one and let the agent's account use it"
        ) from None
    except ValueError:
        # The SDK decodes every login before it connects, and its message may quote one.
        raise Refused(
            "the node cannot read its Docker settings; ask the node's operator to check "
            "DOCKER_HOST, and the registry logins in the config.json of the agent's account"
        ) from None
    try:
        yield engine
    except ERRORS as error:
        raise Refused(
            f"the node's Docker engine failed ({cause_of(error)}); ask the node's operator to "
            "repair it"
        ) from None
    finally:
        engine.close()


def cause_of(error: BaseException) -> str:
    if isinstance(error, APIError):
        return str(error.explanation)
    while error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error)


def get_image(image: str) -> None:
    with connected() as engine:
        try:
            try:
                engine.images.get(image)
            except NotFound:
                for progress in engine.api.pull(image, stream=True, decode=True):
                    if "error" in progress:
                        raise DockerException(progress["error"]) from None
        except DockerException as error:
            cause = error.explanation if isinstance(error, APIError) else error
            raise Refused(
                f"the node does not have the image {image}, and cannot pull it ({cause}); check "
                "the image's name, or ask the node's operator to pull it or to add a `docker login`"
            ) from None


def containers_of(node_id: str) -> dict[str, int]:
    """The attempt of each container of this node, by the container's id."""
    with connected() as engine:
        found = engine.api.containers(all=True, filters={"label": f"{NODE_LABEL}={node_id}"})
    return {each["Id"]: int(each["Labels"][ATTEMPT_LABEL]) for each in found}


def remove(container: str) -> None:
    with connected() as engine, contextlib.suppress(NotFound):
        try:
            engine.api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != HTTPStatus.CONFLICT:
                raise
            # Another process is removing it already.
            engine.api.wait(container, timeout=_TIMEOUT_SECONDS, condition="removed")
