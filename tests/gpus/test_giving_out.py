"""A real cluster whose agent has no flags about GPUs, and a stand-in for nvidia-smi."""

import subprocess

import pytest

from tests.gpus.stand_ins import A100, nvidia, uuid
from tests.harness import LiveCluster, eventually

SHOW = 'echo "$CUDA_VISIBLE_DEVICES/$ROCR_VISIBLE_DEVICES/${HIP_VISIBLE_DEVICES-unset}"'
THEIRS = {f"{name}_VISIBLE_DEVICES": "0,1" for name in ("CUDA", "ROCR", "HIP")}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    live = LiveCluster(tmp_path_factory.mktemp("gpus"))
    live.env = {name: value for name, value in live.env.items() if name not in THEIRS}
    live.env["PATH"] = f"{nvidia(live.folder, A100, A100, A100)['PATH']}:{live.env['PATH']}"
    try:
        yield live.start(n1=4)
    finally:
        live.close()


def first_line(job):
    return eventually(lambda: b"".join(chunk.stdout for chunk in job.logs())).decode().strip()


def test_a_task_that_asks_for_no_gpu_sees_none(lab):
    assert lab.cli("run", "--shell", SHOW, env=THEIRS).stdout == "//unset\n"


@pytest.mark.parametrize(
    "flags", ["--gres=gpu:a100:2", "--gpus=2 --constraint=A100_80GB", "--gres=gpu:nvidia_a100:2"]
)
def test_a_job_script_asks_for_a_model(lab, flags):
    sbatch = f"{lab.cli('slurm-path').stdout.strip()}/sbatch"
    command = [sbatch, "--wait", "-o", "out", *flags.split(), "--wrap", SHOW]
    subprocess.run(command, env=lab.env | THEIRS, cwd=lab.folder, check=True, timeout=120)
    assert (lab.folder / "out").read_text() == f"{uuid(0)},{uuid(1)}//unset\n"


def test_a_task_keeps_its_gpu_when_the_agent_returns_to_fewer_cards(lab):
    def start(expected):
        options = {"resource": {"gpu": 1}, "require": {"gpu": "a100", "gpu_memory": "80G"}}
        job = lab.submit(None, shell=f"{SHOW}; sleep 600", env=THEIRS, **options)
        assert first_line(job) == f"{uuid(expected)}//unset"
        return job

    first, second = start(0), start(1)
    first.cancel()
    lab.cli("wait", first.id, status=None)
    lab.agents["n1"].terminate()
    lab.agents["n1"].wait()
    nvidia(lab.folder, A100, A100, A100, missing=[0])
    lab.start_agent("n1", 4, "--label", "gpu_vendor=ours")
    eventually(lambda: lab.client.nodes()[0].labels["gpu_vendor"] == "ours")
    assert lab.client.nodes()[0].resources == {"gpu": 2}
    third = start(2)
    for job in (second, third):
        job.cancel()
