"""Docker and Apptainer pull from Docker's own registry, which wants a login."""

import contextlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.containers.test_apptainer import NOBODY, PATH, folder  # noqa: F401
from tests.harness import LiveCluster
from tests.real.services import Services

LOGIN = {"username": "ana", "password": "s3cret"}
HASHED = "$2b$04$CoKN64Av86.Tn6yyEZsmveKSKAtRQklB8u5W97p4NwncHeNIkFjRa"


@pytest.fixture(scope="module")
def lab(folder, docker_engine):  # noqa: F811
    """A cluster with no node, and the name of an image that only the registry has."""
    with (
        contextlib.closing(LiveCluster(folder)) as cluster,
        contextlib.closing(Services(cluster)) as services,
    ):
        cluster.env |= {"PATH": PATH, "DOCKER_CONFIG": f"{folder}/docker"}
        address = services.address()
        (folder / "users").write_text(f"ana:{HASHED}\n")
        settings = {
            "version": "0.1",
            "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": f"{folder}/blobs"}},
            "auth": {"htpasswd": {"realm": "lab", "path": f"{folder}/users"}},
        }
        (folder / "registry.yml").write_text(json.dumps(settings))
        services.start("registry", ["docker-registry", "serve", "registry.yml"])
        services.wait_for(f"http://{address}/")
        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
            tar.add(folder / "root", ".")
        name = f"{address}/lab/tool"
        docker_engine.api.import_image_from_data(layer.getvalue(), name, "1")
        said = docker_engine.images.push(name, "1", auth_config=LOGIN, stream=True, decode=True)
        [digest] = [line["aux"]["Digest"] for line in said if "aux" in line]
        docker_engine.images.remove(f"{name}:1")
        yield cluster.start(), name, digest
        for image in docker_engine.images.list(name):
            image.remove(force=True)


@pytest.mark.parametrize("runtime", ["docker", "apptainer"])
def test_an_image_is_pulled_by_tag_and_by_digest_once_there_is_a_login(lab, runtime):
    cluster, name, digest = lab
    (home := cluster.folder / f"home-{runtime}").mkdir()
    os.chown(home, NOBODY, -1)
    # Only this agent sees that the account has a home.
    accounts = Path("/etc/passwd").read_text().replace("/nonexistent", str(home))
    (cluster.folder / "passwd").write_text(accounts)
    script = 'mount --bind passwd /etc/passwd && exec "$@"'
    cluster.launchers[runtime] = ["unshare", "--mount", "sh", "-c", script, "-"]
    cluster.config.write_text(
        f'[agent]\nrun_as = "nobody"\ncontainer_runtime = "{runtime}"\nallow_images = ["{name}"]'
    )
    cluster.start_agent(runtime, 1, "--label", f"with={runtime}")

    def run(image, **options):
        flags = ("--image", image, "--require", f"with={runtime}")
        return cluster.cli("run", *flags, "--", "/bin/cat", "/origin", **options)

    refusal = run(f"{name}:1", status=None).stderr
    assert "login" in refusal
    assert "auth" in refusal

    address = name.partition("/")[0]
    flags = ["--username", LOGIN["username"], "--password-stdin"]
    login = {
        "docker": ["docker", "login", *flags, address],
        "apptainer": ["apptainer", "registry", "login", *flags, f"docker://{address}"],
    }[runtime]
    env = cluster.env
    if runtime == "apptainer":
        # Its logins are those of the task's account, and Docker's are the agent's.
        account = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        login = [*cluster.launchers[runtime], *account, *login]
        env = {"PATH": PATH, "HOME": str(home)}
    password = LOGIN["password"].encode()
    subprocess.run(login, input=password, cwd=cluster.folder, env=env, check=True)

    assert run(f"{name}:1").stdout == "the image\n"
    # Some nodes mount homes read-only.
    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    assert run(f"{name}@{digest}").stdout == "the image\n"
    assert "manifest unknown" in run(f"{name}:absent", status=None).stderr
    assert LOGIN["password"] not in cluster.log(runtime)
