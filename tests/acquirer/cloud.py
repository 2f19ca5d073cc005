"""A cloud for the command provider: `python cloud.py create|delete|list`, run in its own folder.

A machine is a folder under machines/, with a real agent. A file under faults/ turns a fault on.
"""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

MACHINES = Path("machines").absolute()


def has_fault(name):
    return Path("faults", name).exists()


def names():
    return sorted(path.name for path in MACHINES.iterdir())


def boot(name, invite, folder=MACHINES, env=os.environ, joins=True):
    machine = folder / name
    machine.mkdir()
    (machine / "cores").write_text("2\n")
    if joins:
        flags = ["--name", name, "--cores-file", machine / "cores", "--work-dir", machine]
        flags += ["--config", folder.parent / "slacktide.toml"]
        subprocess.run(
            ["setsid", "--fork", sys.executable, "-P", "-m", "slacktide", "agent", *flags],
            env={**env, "SLACKTIDE_JOIN": invite, "MACHINE": str(machine)},
            check=True,
        )


def power_off(machine):
    """With no goodbye to the server."""
    import psutil

    doomed = []
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("MACHINE") == str(machine):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(machine, ignore_errors=True)


def main(verb):
    name, invite = os.environ.get("SLACKTIDE_NODE"), os.environ.get("SLACKTIDE_JOIN")
    fails, hangs = has_fault(f"{verb}-fails"), has_fault(f"{verb}-hangs")
    call = {"verb": verb, "node": name, "invite": invite, "pid": os.getpid(), "argv": sys.argv}
    with open("calls", "a") as calls:
        fcntl.flock(calls, fcntl.LOCK_EX)
        if verb == "create" and not (fails or hangs):
            boot(name, invite, joins=not has_fault("never-joins"))
        print(json.dumps({**call, "at": time.monotonic(), "machines": names()}), file=calls)
    if fails:
        sys.exit(f"quota exceeded for user data {invite}")
    if hangs:
        while has_fault(f"{verb}-hangs"):
            time.sleep(0.05)
        if verb == "create":
            boot(name, invite)
    if verb == "delete":
        if name not in names():
            sys.exit(f"there is no machine {name}")
        power_off(MACHINES / name)
    elif verb == "list":
        print(json.dumps([] if has_fault("list-is-empty") else [{"name": n} for n in names()]))


if __name__ == "__main__":
    main(sys.argv[1])
