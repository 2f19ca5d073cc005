"""The settings, the state's file and the command provider's reading of what it runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from slacktide.errors import InvalidInput, Refused
from slacktide_acquirer import config, store
from slacktide_acquirer.providers import InDoubt, ProviderError
from slacktide_acquirer.providers.command import CommandProvider
from slacktide_acquirer.state import Machine, ProvidedNode

MANUAL = (Path(__file__).parents[2] / "docs/operating/pool.md").read_text()
DOCKER = 'docker.image = "slacktide"'


@pytest.fixture
def load(tmp_path):
    def load(*lines):
        path = tmp_path / "pool.toml"
        path.write_text("\n".join(["[acquirer]", 'state_dir = "."', *lines]))
        return config.load(path)

    return load


@pytest.mark.parametrize(
    ("lines", "bounds", "limit"),
    [
        (["size = 3"], (3, 3), 4),
        (["size = 30"], (30, 30), 33),
        (["size = 100", "swap_fraction = 0.07"], (100, 100), 107),
        (["max_nodes = 100", "swap_fraction = 0.29"], (0, 71), 100),
        (["size = 3", 'rule = "Fixed"'], (3, 3), 3),
        (["max_nodes = 4"], (0, 4), 4),
        (["max_nodes = 1", "swap_fraction = 1"], (0, 1), 1),
        (["Min-Nodes = 2", "max_nodes = 20"], (2, 18), 20),
        (["max_nodes = 4", "spare_nodes = 1"], (0, 3), 4),
    ],
)
def test_the_maximum_leaves_room_for_swaps(load, lines, bounds, limit):
    settings = load(DOCKER, *lines)
    assert (settings.bounds, settings.limit) == (bounds, limit)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["size = 1"], "name one provider"),
        (["size = 1", DOCKER, "[acquirer.process]"], "name one provider"),
        (["size = 1", "[acquirer.process]"], "set cores under [acquirer.node]"),
        (["size = 1", 'command = {create = "a b", delete = [], list = []}'], "expected a list"),
        (["size = 1", 'command = {create = ["a"], delete = [], list = []}'], "delete is empty"),
        ([DOCKER], "set size for a steady pool"),
        ([DOCKER, "size = -1"], "size must be from 0"),
        ([DOCKER, "size = 2", "max_nodes = 1"], "size is above max_nodes"),
        ([DOCKER, "size = 2", "min_nodes = 1"], "follows the backlog"),
        ([DOCKER, "max_node = 2"], "did you mean 'max_nodes'"),
        ([DOCKER, "size = 1", "swap_fraction = nan"], "swap_fraction must be"),
        ([DOCKER, "size = 1", "price_per_node_hour = nan"], "price_per_node_hour must be"),
        ([DOCKER, "size = 1", 'poll_every = "0s"'], "poll_every must be above 0"),
        ([DOCKER, "size = 1", 'name = "../up"'], "small letters"),
        ([DOCKER, "size = 1", 'advertise = "http://x"'], "not an address"),
    ],
)
def test_a_wrong_setting_is_named(load, lines, words):
    with pytest.raises(InvalidInput, match=re.escape(words)):
        load(*lines)


def test_the_manual_has_a_valid_example_for_each_provider(tmp_path):
    providers = set()
    for example in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL):
        (tmp_path / "example.toml").write_text(example)
        providers.add((settings := config.load(tmp_path / "example.toml")).provider)
        # The supplied image has no other account, so its agents would decline every task.
        assert not settings.docker or "--run-as=slacktide" in settings.docker.agent_args
    assert providers == {"docker", "process", "command"}


@pytest.mark.parametrize(
    ("content", "words"),
    [("", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 2}', "upgrade")],
)
def test_a_state_that_cannot_be_read_is_refused_and_kept(load, tmp_path, content, words):
    (tmp_path / "pool.json").write_text(content)
    with pytest.raises(Refused, match=words):
        store.resume(load(DOCKER, "size = 1"))
    assert (tmp_path / "pool.json").read_text() == content


def test_new_settings_forget_what_nodes_offered_but_cannot_strand_a_node(load, tmp_path):
    state = store.resume(load(DOCKER, "size = 1"))
    state.pool.requested("n", 0)
    state.machines["n"], state.kinds["n"] = Machine(0), ProvidedNode(1_000, 0, {}, {})
    store.save(tmp_path, state)
    assert store.resume(load(DOCKER, "size = 2")) == state
    assert store.resume(load(DOCKER, "size = 1", "node.cores = 8")).kinds == {}
    with pytest.raises(Refused, match=r"still has 1 node from \[acquirer.docker\]"):
        store.resume(load("size = 1", "node.cores = 1", "[acquirer.process]"))


@pytest.mark.parametrize("provider", [DOCKER, 'process.work_dir = "{}"'])
def test_a_pool_with_nodes_is_not_looked_for_in_another_place(
    load, tmp_path, monkeypatch, provider
):
    def resume(place):
        monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/{place}")
        return store.resume(load("size = 1", "node.cores = 1", provider.format(place)))

    store.save(tmp_path, resume("unused"))
    state = resume("old")
    state.pool.requested("n", 0)
    state.machines["n"] = Machine(0)
    store.save(tmp_path, state)
    assert resume("old") == state
    with pytest.raises(Refused, match=r"still has 1 node made with .*/old: put that back"):
        resume("new")


def shell_provider(tmp_path, script):
    command = ("sh", "-c", script)
    table = config.CommandTable(create=command, delete=command, list=command)
    return CommandProvider(table, "p-ab", tmp_path, 60)


@pytest.mark.parametrize(
    "printed",
    [
        "p-ab-1\np-ab-20\n",
        "\ufeffNAME\r\nP-AB-1\r\n\r\np-ab-20.example.internal\r\n",
        "p-ab-1\tp-ab-20\tp-ab-3-disk\txp-ab-4\tp-cd-5",
        '[{"name": "p-ab-1"}, {"id": "zones/z/instances/p-ab-20"}]',
    ],
)
def test_names_are_found_in_any_listing(tmp_path, printed):
    (tmp_path / "printed").write_bytes(printed.encode())
    assert shell_provider(tmp_path, "cat printed").list().names == {"p-ab-1", "p-ab-20"}


@pytest.mark.parametrize("echo", ['echo "$SLACKTIDE_JOIN"', 'echo "$SLACKTIDE_JOIN" | base64 -w0'])
def test_an_invite_that_a_command_prints_is_hidden(tmp_path, echo):
    with pytest.raises(ProviderError, match=r"code 3: \[hidden\]$"):
        shell_provider(tmp_path, f"{echo} >&2; exit 3").create("p-ab-1", "slacktide1_" + "s" * 99)


def test_a_command_that_prints_without_end_is_stopped(tmp_path):
    with pytest.raises(InDoubt, match="limit of 16 MiB"):
        shell_provider(tmp_path, "yes").list()


def test_help_has_examples_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "slacktide", "acquirer", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Examples:" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in modules
    assert not modules & {"msgspec", "grpc", "docker", "structlog", "rich"}
