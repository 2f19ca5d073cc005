"""Which GPUs a node offers and gives out, against stand-ins for the vendors' tools."""

import shutil

import pytest
from structlog.testing import CapturingLogger

from slacktide._formats.gpu_models import labels_meant, short_model
from slacktide.errors import InvalidInput, Refused
from slacktide_nodeagent.containers.plan import ContainerPlan
from slacktide_nodeagent.gpus import vendors
from slacktide_nodeagent.gpus.assignments import GpuAssignments
from slacktide_nodeagent.gpus.offer import find_gpus
from slacktide_nodeagent.gpus.vendors import CUDA, CUDA_ORDER, HIP, ROCR
from tests.gpus.stand_ins import A100, DISPLAY, amd, nvidia, tool, uuid

MI210 = [("AMD Instinct MI210", f"GPU-{number:016x}", 64) for number in (10, 11, 12)]


def offered(env, count=None):
    return [gpu.id for gpu in find_gpus(count, env).offered]


def assignments(env, count=None, held=()):
    made = GpuAssignments(find_gpus(count, env), env)
    made.adopt(dict(enumerate(held, 100)))
    return made


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("Tesla V100-PCIE-32GB", "v100"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA GeForce RTX 2080 Ti", "rtx2080ti"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("AMD Instinct MI250X/MI250", "mi250x"),
    ],
)
def test_a_model_has_the_name_that_people_use(name, model):
    assert short_model(name) == model


@pytest.mark.parametrize(
    ("model", "memory", "same", "sized", "other"),
    [
        ("a100", "80G", "A100 nvidia_a100", "a100_80gb a100-80g A100-SXM4-80GB", "a10 a100-40g"),
        ("a40", "45G", "a40", "a40_48gb", "a4 48gb nvidia a40_0g"),
        ("rtx2080ti", "11G", "2080ti rtx_2080_ti geforce_rtx_2080_ti", "", "rtx2080"),
        ("a100_1g.5gb", "5G", "1g.5gb nvidia_a100_1g.5gb", "", "a100 2g.10gb h100_1g.5gb"),
    ],
)
def test_a_model_is_known_as_job_scripts_spell_it(model, memory, same, sized, other):
    labels = {"gpu": model, "gpu_memory": memory}
    for spellings, meant in ((same, {"gpu": model}), (sized, labels), (other, {})):
        for spelling in spellings.split():
            assert labels_meant(spelling, labels) == meant, spelling


def test_a_host_without_the_tools_offers_none_and_sets_no_variable(tmp_path):
    env = {"PATH": str(tmp_path), "ROCM_PATH": str(tmp_path)}
    offer = find_gpus(None, env)
    assert (offer.resources, offer.labels, offer.problems) == ({}, {}, [])
    assert assignments(env).take(1, 0).env == {}


@pytest.mark.parametrize(
    ("listed", "numbers"),
    [("2,0", [2, 0]), (f"{uuid(1)[:8]}, 2", [1, 2]), ("1,-1,2", [1]), ("1,1", [1]), ("", [])],
)
def test_the_agent_offers_only_what_its_own_list_names(tmp_path, listed, numbers):
    env = nvidia(tmp_path, A100, A100, A100) | {CUDA: listed}
    assert offered(env) == list(map(uuid, numbers))
    assert assignments(env).take(1, 0).env == {CUDA: "", ROCR: ""}


def test_of_unlike_cards_the_largest_are_offered_unless_the_operator_counts_more(tmp_path):
    env = nvidia(tmp_path, DISPLAY, A100, A100)
    offer = find_gpus(None, env)
    assert offer.labels == {"gpu": "a100", "gpu_memory": "80G", "gpu_vendor": "nvidia"}
    assert "leaves 1 unused" in offer.problems[0]
    assert (offered(env), offered(env, 1)) == ([uuid(1), uuid(2)], [uuid(1)])
    assert find_gpus(3, env).labels == {"gpu_vendor": "nvidia"}


def test_a_number_among_unlike_cards_counts_only_in_the_order_of_the_bus(tmp_path):
    env = nvidia(tmp_path, DISPLAY, A100) | {CUDA: "0"}
    assert offered(env) == []
    assert "PCI_BUS_ID" in find_gpus(None, env).problems[0]
    assert offered(env | {CUDA_ORDER: "PCI_BUS_ID"}) == [uuid(0)]


def test_a_card_in_mig_mode_is_offered_as_its_slices(tmp_path):
    env = nvidia(tmp_path, (*A100, "3g.40gb", "3g.40gb"), (*A100, "3g.40gb", "1g.10gb"))
    assert offered(env) == ["MIG-00ab", "MIG-01ab", "MIG-10ab"]
    labels = find_gpus(None, env | {CUDA: "MIG-11ab"}).labels
    assert (labels["gpu"], labels["gpu_memory"]) == ("a100_1g.10gb", "10G")


def test_a_card_that_shares_the_hosts_memory_states_none(tmp_path):
    offer = find_gpus(None, nvidia(tmp_path, ("NVIDIA GB10", "[N/A]")))
    assert offer.labels == {"gpu": "gb10", "gpu_vendor": "nvidia"}


def test_amd_cards_pass_both_of_the_agents_lists(tmp_path):
    env = amd(tmp_path, *MI210) | {ROCR: "2,1", HIP: "1"}
    assert find_gpus(None, env).labels == {"gpu": "mi210", "gpu_memory": "64G", "gpu_vendor": "amd"}
    assert assignments(env).take(1, 1).env == {ROCR: MI210[1][1], CUDA: "0"}


def test_an_agent_that_is_given_the_amd_cards_leaves_nvidias_to_the_first(tmp_path):
    env = nvidia(tmp_path, A100) | amd(tmp_path, MI210[0])
    assert offered(env) == [uuid(0)]
    assert offered(env | {ROCR: MI210[0][1]}) == [MI210[0][1]]


def test_amd_cards_without_a_uuid_of_their_own_go_by_number(tmp_path):
    card = ("AMD Radeon RX 6600", "GPU-XX", 8)
    assert offered(amd(tmp_path, ("AMD Radeon Graphics", "GPU-XX", 32), card, card)) == ["1", "2"]
    assert offered(amd(tmp_path, MI210[0], MI210[0])) == ["0", "1"]


def test_a_docker_container_gets_the_file_of_its_own_amd_card(tmp_path, monkeypatch):
    monkeypatch.setattr(vendors, "_KFD_NODES", tmp_path)
    for place in range(3):
        (tmp_path / str(place)).mkdir()
        (tmp_path / str(place) / "properties").write_text(
            f"simd_count 416\nlocation_id {(place + 2) * 256}\nunique_id {10 + place}\n"
            f"drm_render_minor {128 + place}\n"
        )
    share = assignments(amd(tmp_path, *MI210) | {ROCR: "1"}).take(1, 1)
    arguments = ContainerPlan(
        name="c",
        labels={},
        image="rocm",
        command=["true"],
        env=share.env,
        uid=1,
        gid=1,
        groups=[],
        scratch="/s",
        read_only={},
        gpus=[],
        millicores=1000,
        memory_bytes=None,
        amd_devices=[share.gpus[0].device],
    ).arguments()
    assert arguments["devices"] == ["/dev/kfd", "/dev/dri/renderD129"]
    assert (arguments["device_requests"], arguments["environment"][ROCR]) == ([], "0")


def test_a_tool_that_fails_hides_its_cards_but_not_the_other_vendors(tmp_path):
    tool(tmp_path, "nvidia-smi", "echo Driver/library version mismatch; exit 18")
    offer = find_gpus(None, amd(tmp_path, *MI210))
    assert offer.resources == {"gpu": 3}
    assert "nvidia-smi failed (Driver/library version mismatch)" in offer.problems[0]


def test_a_tool_that_hangs_is_named_while_it_is_awaited_and_then_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(vendors, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(vendors, "_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(vendors, "log", log := CapturingLogger())
    offer = find_gpus(None, tool(tmp_path, "nvidia-smi", f"exec {shutil.which('sleep')} 600"))
    assert [call.args for call in log.calls] == [("waiting for nvidia-smi to list the GPUs",)]
    assert offer.offered == []
    assert "gave no answer" in offer.problems[0]


def test_gpus_that_only_the_operator_knows_of_are_named_as_the_agent_was_given_them(tmp_path):
    env = tool(tmp_path, "nvidia-smi", "exit 9")
    assert offered(env, 2) == ["0", "1"]
    assert offered(env | {CUDA: "3, GPU-ab,5"}, 2) == ["3", "GPU-ab"]
    own = {CUDA_ORDER: "PCI_BUS_ID", ROCR: "4,5"}
    assert assignments(env | own, 2).take(1, 1).env == {CUDA: "0"} | own
    with pytest.raises(InvalidInput, match="lists only 1 device"):
        find_gpus(2, env | {CUDA: "3"})


@pytest.mark.parametrize(("listed", "free"), [({}, [0, 2]), ({CUDA: "1,2,0"}, [1, 0])])
def test_a_gpu_that_the_last_release_gave_out_by_number_stays_taken(tmp_path, listed, free):
    env = nvidia(tmp_path, A100, A100, A100) | listed
    given = assignments(env, 3, held=[{"devices": {"gpu": [1]}}])
    assert given.take(1, 2).ids == list(map(uuid, free))


def test_no_gpu_is_given_out_while_an_older_task_might_have_it(tmp_path):
    by_number = assignments(nvidia(tmp_path, DISPLAY, A100), 2, held=[{"devices": {"gpu": [0]}}])
    note = {"devices": {"gpu": [0]}, "gpus": [uuid(1)]}
    by_uuid = assignments(tool(tmp_path, "nvidia-smi", "exit 9"), 2, held=[note])
    for given in (by_number, by_uuid):
        with pytest.raises(Refused, match="cannot tell which GPUs are free"):
            given.take(1, 1)
        given.release(100)
        assert len(given.take(1, 2).ids) == 2
