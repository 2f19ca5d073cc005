"""What needs no engine: names, the operator's rules, and the casting of a trace."""

from pathlib import Path

import pytest

from deploy.replay import cast, millicores_at
from slacktide._submit.prepare import prepare
from slacktide.errors import InvalidInput, Refused
from slacktide_acquirer import config as acquirer_config
from slacktide_nodeagent import config as agent_config
from slacktide_nodeagent.containers import engine
from slacktide_nodeagent.containers.plan import ContainerPlan
from slacktide_nodeagent.containers.policy import (
    SharedInput,
    check_image,
    path_inside,
    shared_input,
)
from slacktide_rm import config as server_config
from slacktide_simulator.traces import Step

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize("image", ["python", "python:3.12-slim", f"host:5000/a/b_c@{DIGEST}"])
def test_a_container_job_carries_neither_the_folder_nor_the_environment(image):
    spec = prepare(["true"], {"image": image}).spec
    assert (spec.stages[0].image, spec.stages[0].cwd, spec.env) == (image, None, {})


@pytest.mark.parametrize("image", ["", "-x", "a b", "lab/../x", "a?b", "oras://a.sif", "a" * 500])
def test_what_is_not_an_image_name_is_refused(image):
    with pytest.raises(InvalidInput, match="not the name of an image"):
        prepare(["true"], {"image": image})


def test_a_damaged_registry_login_declines_the_task(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"auths": {"lab": {"auth": "not base64"}}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    with pytest.raises(Refused, match="cannot read its Docker settings"):
        engine.get_image("lab/tool")


def test_an_image_excludes_a_working_folder():
    with pytest.raises(InvalidInput, match="an image or cwd"):
        prepare(["true"], {"image": "python", "cwd": "/"})


@pytest.mark.parametrize("image", ["python", "python:3", f"python@{DIGEST}", "lab/a/b:1", "r:4"])
def test_an_allowed_image_passes(image):
    assert check_image(image, ["python", "lab/*", "r:4"]) is None
    assert check_image(image, ["docker://python", "docker://lab/*", "docker://r:4"]) is None


@pytest.mark.parametrize("image", ["python2", "python/x", "python:5000/x", "labs/a", "r", "r:41"])
def test_an_image_that_only_looks_allowed_is_refused(image):
    with pytest.raises(Refused, match="allow_images"):
        check_image(image, ["python", "lab/*", "r:4"])


@pytest.mark.parametrize("line", ['allow_images = ["py*"]', 'allow_mounts = ["/data/.."]'])
def test_a_rule_that_allows_more_than_it_seems_to_is_refused(tmp_path, line):
    (tmp_path / "node.toml").write_text(f"[agent]\n{line}")
    with pytest.raises(InvalidInput, match="cannot hold"):
        agent_config.check(tmp_path / "node.toml")


def test_an_allowed_folder_may_be_a_link_but_covers_no_namesake(tmp_path):
    (tmp_path / "disk").mkdir()
    (data := tmp_path / "data").symlink_to("disk")
    assert shared_input(f"{tmp_path}/disk/a", [str(data)]) == SharedInput(str(data), f"{data}/a")
    for outside in (f"{data}2/a", f"{data}/../a"):
        with pytest.raises(Refused):
            shared_input(outside, [str(data)])


def test_the_nodes_scratch_folder_is_not_mounted_over_that_of_the_task():
    paths = ["/scratch", "/scratch/lab/a", "/scratch2/a", "/srv/scratch"]
    inside = ["/inputs/scratch", "/inputs/scratch/lab/a", "/scratch2/a", "/srv/scratch"]
    assert list(map(path_inside, paths)) == inside


@pytest.mark.parametrize(("gpus", "visible"), [([], "void"), (["1", "3"], "1,3")])
def test_a_container_asks_for_its_own_gpus_whatever_its_variables_say(gpus, visible):
    arguments = ContainerPlan(
        name="c",
        labels={},
        image="cuda",
        command=["true"],
        env={"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": ",".join(gpus)},
        uid=1,
        gid=1,
        groups=[],
        scratch="/s",
        read_only={},
        millicores=1000,
        memory_bytes=None,
        gpus=gpus,
    ).arguments()
    assert [gpu for asked in arguments["device_requests"] for gpu in asked["DeviceIDs"]] == gpus
    assert arguments["environment"]["NVIDIA_VISIBLE_DEVICES"] == visible
    assert arguments["environment"]["CUDA_VISIBLE_DEVICES"] == ("0,1" if gpus else "")


def test_a_new_container_plays_a_node_that_none_has_played():
    nodes = ["a", "b", "c", "n2"]
    roles = cast(["n1", "n2", "old"], nodes, {})
    assert roles == {"n1": "a", "n2": "n2", "old": "b"}
    assert cast(["n1", "n2", "new", "newer"], nodes, roles) == roles | {"new": "c"}


def test_a_replay_scales_cores_and_never_lifts_the_limit():
    steps = [Step(10, 8000), Step(20, 0)]
    assert [millicores_at(steps, moment, 0.25) for moment in (0, 10, 99)] == [100, 2000, 100]


def test_the_compose_configuration_suits_the_server_and_the_acquirer():
    path = Path(__file__).parents[2] / "deploy" / "compose.toml"
    assert server_config.load(path) == server_config.load(None)
    acquirer_config.check(path)


def test_an_image_may_be_typed_as_for_apptainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed = ("docker://python:3", "my tool.sif", "./unpacked/")
    images = [prepare(["true"], {"image": image}).spec.stages[0].image for image in typed]
    assert images == ["python:3", f"{tmp_path}/my tool.sif", f"{tmp_path}/unpacked"]


def test_an_allowed_file_has_no_tags():
    with pytest.raises(Refused, match="allow_images"):
        check_image("/images/a.sif:other.sif", ["/images/a.sif"])
