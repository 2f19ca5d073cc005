"""Installs the other schedulers, and runs each where it can reach nothing but itself."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SCHEDULERS = ("Ray", "HyperQueue", "Dask")
BARE_LOOP = "bare"

_ROOT = Path(__file__).parents[2]
_PINS = _ROOT / "requirements/peers.txt"
_VENV = _ROOT / ".venv-peers"
_NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class Times:
    """In seconds, from the submit until the client knows of the end."""

    array: float
    singles: list[float]


def install() -> None:
    receipt = _VENV / _PINS.name
    if receipt.exists() and receipt.read_text() == _PINS.read_text():
        return
    print(f"installing {', '.join(SCHEDULERS)} in {_VENV}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", _VENV], check=True)
    pip = [_VENV / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--requirement", _PINS], check=True, stdout=sys.stderr)
    receipt.write_text(_PINS.read_text())


def measure(name: str, array: int, singles: int) -> Times:
    """It starts afresh and is gone on return, so it takes no CPU from whatever is timed next."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = [_VENV / "bin/python", "-P", Path(__file__).with_name("peer.py")]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        path = f"{_VENV / 'bin'}:{os.environ['PATH']}:/usr/sbin"
        done = subprocess.run(
            [*_NAMESPACES, *as_root, *_WITH_LOOPBACK, *script, name, str(array), str(singles)],
            env={**os.environ, "HOME": home, "TMPDIR": home, "PATH": path},
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
    if done.returncode:
        raise RuntimeError(f"{name} did not run:\n{done.stderr[-3000:]}")
    return Times(**json.loads(done.stdout))
