"""This module makes variables about a host, a session or an account true where a task runs.

Only inherited variables change. Those of `--env`, and those of a spec that a program wrote, stay.
"""

import re
import socket
from dataclasses import dataclass, field

from slacktide._host.inherited import ORIGIN
from slacktide._protocol.messages import Template
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.keeper.variables import EXECUTABLE, OWNED, WRITABLE

_OF_AN_ACCOUNT = (
    "MAIL", "KRB5CCNAME", "SUDO_USER", "SUDO_UID", "SUDO_GID", "SUDO_COMMAND", "SUDO_HOME",
    "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME",
)  # fmt: skip
# These name the sockets, terminals and processes of one account on one host.
_OF_A_SESSION = (
    "DISPLAY", "XAUTHORITY", "WAYLAND_DISPLAY", "WINDOWID", "SESSION_MANAGER",
    "SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY",
    "DBUS_SESSION_BUS_ADDRESS", "DBUS_SESSION_BUS_PID", "GPG_AGENT_INFO", "GPG_TTY",
    "XDG_SESSION_ID", "XDG_SESSION_TYPE", "XDG_SESSION_CLASS", "XDG_SEAT", "XDG_VTNR",
    "TMUX", "TMUX_PANE", "STY", "INVOCATION_ID", "JOURNAL_STREAM", "NOTIFY_SOCKET",
)  # fmt: skip
_DISPLAY_ON_THE_NETWORK = re.compile(r"(?!localhost:|unix:|127\.)[\w.-]+:[0-9]")
# Each of these counts CPUs from 0, as if its job had the machine to itself.
_THREAD_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# So do these launchers by default. MPICH's binds nothing unless it is asked to.
_NO_RANK_BINDING = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    # Open MPI from version 5.
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "I_MPI_PIN": "off",
    "MV2_ENABLE_AFFINITY": "0",
}


@dataclass(slots=True)
class Corrected:
    """This is a task's environment after those corrections."""

    env: dict[str, str]
    # As in `Spawn`. A look at a path may hang, so it is left to the start of the task itself.
    path_variables: dict[str, list[str]] = field(default_factory=dict)


def corrected(template: Template, account: Account) -> Corrected:
    env = {**template.job_spec.env, **template.stage.env}
    inherited = env.keys() - template.stage.env.keys() if ORIGIN in env else set()
    user, _, host = env.pop(ORIGIN, "").rpartition("@")
    here = socket.gethostname()

    stale: set[str] = set()
    if user != account.name:
        stale.update(_OF_AN_ACCOUNT)
    if (user, host) != (account.name, here):
        stale.update(_OF_A_SESSION)
    if user == account.name and _DISPLAY_ON_THE_NETWORK.match(env.get("DISPLAY", "")):
        stale -= {"DISPLAY", "XAUTHORITY"}
    if not template.stage.exclusive:
        stale.update(_THREAD_BINDING, _NO_RANK_BINDING)
    for name in stale & inherited:
        del env[name]

    truths = {"HOSTNAME": here, "USER": account.name, "LOGNAME": account.name}
    # In zsh this is the host's name, but compilers from conda put their target in it.
    if env.get("HOST") == host:
        truths["HOST"] = here
    if user != account.name:
        truths["HOME"] = account.home
    env.update((name, truths[name]) for name in truths.keys() & inherited)

    needs = {"TMPDIR": [WRITABLE, "/tmp"], "XDG_RUNTIME_DIR": [OWNED, ""]}
    if env.get("HOME") != account.home:
        needs["HOME"] = [OWNED, account.home]
    if host != here:
        needs["SHELL"] = [EXECUTABLE, "/bin/sh"]
    return Corrected(
        env if template.stage.exclusive else _NO_RANK_BINDING | env,
        {name: need for name, need in needs.items() if name in inherited},
    )
