import socket

import pytest

from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.inherited import corrected
from tests.nodeagent.launches import template

ANA = Account(1000, 1000, [], "ana", "/home/ana")
HERE = socket.gethostname()


def correct(inherited, origin="ana@laptop", **stage):
    marked = inherited | ({"SLACKTIDE_ORIGIN": origin} if origin else {})
    return corrected(template(job_env=marked, **stage), ANA)


@pytest.mark.parametrize(
    ("name", "value", "origin", "expected"),
    [
        ("SSH_AUTH_SOCK", "/tmp/a", "ana@laptop", None),
        ("SSH_AUTH_SOCK", "/tmp/a", f"bo@{HERE}", None),
        ("SSH_AUTH_SOCK", "/tmp/a", f"ana@{HERE}", "/tmp/a"),
        ("SSH_AUTH_SOCK", "/tmp/a", "", "/tmp/a"),
        ("DISPLAY", "localhost:10.0", "ana@laptop", None),
        ("DISPLAY", "laptop:0", "ana@laptop", "laptop:0"),
        ("HOST", "laptop", "ana@laptop", HERE),
        ("HOST", "x86_64-conda-linux-gnu", "ana@laptop", "x86_64-conda-linux-gnu"),
        ("XDG_CACHE_HOME", "/big/cache", "ana@laptop", "/big/cache"),
        ("XDG_CACHE_HOME", "/big/cache", "bo@corp@laptop", None),
        ("TEMP", "300", "bo@laptop", "300"),
    ],
)
def test_a_variable_is_kept_only_where_it_is_still_true(name, value, origin, expected):
    assert correct({name: value}, origin).env.get(name) == expected


def test_the_accounts_own_home_is_never_looked_at_since_it_may_hang():
    assert correct({"HOME": "/home/ana"}).path_variables == {}
    assert correct({"HOME": "/Users/ana"}).path_variables == {"HOME": ["owned", "/home/ana"]}


def test_binding_to_cpus_is_off_unless_it_was_chosen_or_the_node_is_the_tasks_own():
    binding = {"OMP_PROC_BIND": "close", "I_MPI_PIN": "on"}
    shared = correct(binding).env
    assert (shared.get("OMP_PROC_BIND"), shared["I_MPI_PIN"]) == (None, "off")
    assert binding.items() <= correct(binding, env=binding).env.items()
    assert correct(binding, exclusive=True).env == binding
