"""The real Apptainer, under an agent that is root, for the tasks of an ordinary account."""

import io
import os
import platform
import pwd
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path

import psutil
import pytest

from slacktide_nodeagent.doctor.apptainer import check_apptainer
from slacktide_nodeagent.doctor.finding import Health
from slacktide_nodeagent.keeper.apptainer import without_apptainer
from tests.containers.conftest import Site
from tests.containers.registry import registry
from tests.gpus.stand_ins import A100, nvidia, uuid
from tests.harness import LiveCluster, eventually

# CI keeps it off the PATH, where the agents of other tests would find it.
PATH = f"{os.environ['PATH']}:/opt/apptainer/bin"
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("apptainer", path=PATH), reason="needs root and Apptainer"
)
PROGRAMS = ("sh", "bash", "cat", "env", "id", "sleep")
NOBODY = pwd.getpwnam("nobody").pw_uid


@pytest.fixture(scope="module")
def folder():
    """Unlike pytest's own, any account can enter it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        root = Path(name, "root")
        paths = [shutil.which(program) for program in PROGRAMS]
        libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *paths], text=True))
        for path in {*paths, *libraries}:
            copy = root / (f"bin/{Path(path).name}" if path in paths else path[1:])
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        (root / "usr").mkdir(exist_ok=True)
        (root / "usr/bin").symlink_to("../bin")
        (root / "origin").write_text("the image\n")
        Path(name, "images").mkdir()
        build = ["apptainer", "--silent", "build", f"{name}/images/tool.sif", root]
        subprocess.run(build, check=True, env={"PATH": PATH, "APPTAINER_CONFIGDIR": f"{name}/own"})
        yield Path(name)


@pytest.fixture(scope="module")
def lab(folder):
    live = LiveCluster(folder)
    live.env["PATH"] = f"{nvidia(folder, A100)['PATH']}:{PATH}"
    (folder / "data, shared").mkdir()
    config = f"""[agent]
        run_as = "nobody"
        container_runtime = "apptainer"
        allow_images = ["{folder}/images/*", "ADDRESS/*"]
        allow_mounts = ["data, shared"]
        kill_grace = "1m"
    """
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as tar:
        tar.add(folder / "root", ".")
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    try:
        with registry(layer.getvalue(), architecture) as address:
            live.start(config.replace("ADDRESS", address), n1=2)
            site = Site(live, None, f"{folder}/images/tool.sif")
            site.registry = address
            yield site
    finally:
        live.close()


def test_a_file_runs_as_the_tasks_account_with_only_its_own_variables(lab):
    odd = '$(id) "a,b\nc'
    script = 'cat /origin; id -u; echo "$PWD $HOME $ODD ${OURS-unset}" >result; exit 3'
    flags = ("--env", f"ODD={odd}", "--env", "APPTAINER_BIND=/absent", "--collect", "result")
    flags += ("--image", "images/tool.sif", "--require", "apptainer=true")
    done = lab.cluster.cli("run", *flags, "--shell", script, env={"OURS": "1"}, status=3)
    assert done.stdout == f"the image\n{NOBODY}\n"
    (result,) = lab.cluster.folder.rglob("result")
    assert result.read_text() == f"/scratch /scratch {odd} unset\n"


def test_it_reads_its_input_and_sees_its_gpu_but_no_other_folder(lab, folder):
    (source := folder / "data, shared" / "input").write_text("given\n")
    source.chmod(0o666)
    script = f"""cat "$SLACKTIDE_INPUT"; echo $CUDA_VISIBLE_DEVICES $HOME
        echo x >"$SLACKTIDE_INPUT" || [ -e {folder}/images ] || echo shut in"""
    done = lab.run(script, "--input", source, "--resource", "gpu=1", "--env", "HOME=/tmp")
    assert done.stdout == f"given\n{uuid(0)} /tmp\nshut in\n"


def test_a_task_may_set_both_its_home_and_its_path(lab):
    flags = ("--image", "images/tool.sif", "--env", "HOME=/tmp", "--env", "PATH=/opt/tool")
    done = lab.cluster.cli("run", *flags, "--", "/bin/sh", "-c", "echo $HOME $PATH")
    assert done.stdout == "/tmp /opt/tool\n"


def test_an_image_of_a_registry_is_pulled_once_by_the_tasks_account(lab, folder):
    pulls = set()
    for name in (f"docker://{lab.registry}/tool:1", f"{lab.registry}/tool:1"):
        assert lab.cluster.cli("run", "--image", name, "cat", "/origin").stdout == "the image\n"
        pulls |= {path.stat()[:5] for path in folder.glob("n1/pulled-images/*/*.sif")}
    assert [uid for *_, uid in pulls] == [NOBODY]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("{registry}/absent", "cannot pull it"),
        ("images/absent.sif", "absent.sif was not found; put the image where"),
        ("images/../other.sif", "does not allow the image"),
    ],
)
def test_an_image_that_cannot_be_had_fails_with_the_cause(lab, image, cause):
    done = lab.cluster.cli("run", "--image", image.format(registry=lab.registry), "id", status=None)
    assert done.returncode
    assert cause in done.stderr


def test_it_is_suspended_outlives_the_agent_and_has_its_grace(lab):
    job = lab.start(
        "echo kept >/tmp/file; trap 'cat /tmp/file; exit' TERM; echo started; "
        "while :; do sleep 0.05; done"
    )
    for cores, state in ((0, "suspended"), (2, "running")):
        lab.cluster.set_cores("n1", cores)
        eventually(lambda state=state: lab.task(job)["state"] == state)
    lab.cluster.agents["n1"].terminate()
    lab.cluster.agents["n1"].wait()
    lab.cluster.start_agent("n1", 2)
    eventually(lambda: "adopted running tasks" in lab.cluster.log("n1"))
    job.cancel()
    eventually(lambda: lab.output(job) == "started\nkept\n")


def test_it_has_a_folder_for_checkpoints_and_is_held_to_its_memory(lab):
    script = """echo saved >$SLACKTIDE_CHECKPOINT/state; cat /checkpoint/state
        for _ in {1..30}; do text=x$text$text; done"""
    job = lab.start(script, checkpoint="self", memory="100M")
    assert lab.ended(job)["reason"] == "out_of_memory"
    assert lab.output(job).startswith("saved\n")


def test_exec_starts_a_command_in_the_tasks_image_and_folders(lab):
    job = lab.start("echo ours >/tmp/file; echo started; sleep 600", env={"NAME": "x"})
    done = lab.cluster.cli("exec", job.id, "--", "sh", "-c", "cat /origin /tmp/file; echo $NAME")
    job.cancel()
    assert done.stdout == "the image\nours\nx\n"


def test_the_doctor_starts_a_container_and_sees_when_none_can_start(folder):
    program = shutil.which("apptainer", path=PATH)
    assert check_apptainer(program, None).health is Health.OK

    # The kernel counts user namespaces against the limit of each one above.
    (blocked := folder / "blocked").write_text(
        f"""#!/bin/sh
        exec unshare --map-root-user sh -c 'echo 1 >/proc/sys/user/max_user_namespaces
        exec unshare --map-user=1 --map-group=1 {program} "$@"' - "$@"
        """
    )
    blocked.chmod(0o755)
    finding = check_apptainer(str(blocked), None)
    assert finding.health is Health.LIMITED
    assert "user namespace" in finding.fact


def test_a_signal_for_the_task_leaves_its_image_mounted(folder):
    script = "trap 'cat /origin; exit' TERM; echo started; while :; do sleep 0.05; done"
    command = ["apptainer", "--silent", "exec", "--userns", "--contain", "images/tool.sif"]
    env = {"PATH": PATH, "APPTAINER_CONFIGDIR": f"{folder}/own"}
    with subprocess.Popen(
        [*command, "sh", "-c", script], cwd=folder, env=env, stdout=subprocess.PIPE, text=True
    ) as starter:
        assert starter.stdout.readline() == "started\n"
        children = {each.name(): each.pid for each in psutil.Process(starter.pid).children()}
        addressees = without_apptainer([starter.pid, *children.values()])
        os.kill(children["sh"], signal.SIGTERM)
        assert starter.stdout.read() == "the image\n"
    assert "squashfuse_ll" in children
    assert addressees == [children["sh"]]
