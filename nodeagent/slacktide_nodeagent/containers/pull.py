"""This helper has Apptainer pull an image into a file, with the rights and logins of an account.

Each account has its own copies, so that none can change or read what another runs.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from slacktide.errors import Refused
from slacktide_nodeagent.accounts import Account, own_account
from slacktide_nodeagent.containers.apptainer import search_path
from slacktide_nodeagent.helpers import become, helper_command, helper_environment

_TIMEOUT_SECONDS = 3600
_ON_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1)(:[0-9]+)?/")
_NETWORK_SETTINGS = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR")


def file_of(image: str, cache: Path, account: Account | None) -> Path:
    uid = (account or own_account()).uid
    return cache / str(uid) / f"{hashlib.sha256(image.encode()).hexdigest()[:32]}.sif"


def get_image(program: str, image: str, path: Path, account: Account | None) -> None:
    """Blocks until the file is there. Raises Refused."""
    if os.path.lexists(path):
        return
    # The task's account can read these, so a proxy's password is kept from it.
    env = {
        name: value
        for name, value in os.environ.items()
        if name.upper() in _NETWORK_SETTINGS and not (account and "@" in value)
    }
    env |= {"PATH": search_path(program), "HOME": (account or own_account()).home}
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        if account:
            os.chown(path.parent, account.uid, account.gid)
        helper = subprocess.run(
            helper_command("containers.pull"),
            input=json.dumps([program, image, str(path), env, account and asdict(account)]),
            env=helper_environment(),
            capture_output=True,
            errors="replace",
            start_new_session=True,
            check=False,
        )
        cause = helper.returncode and (helper.stderr.strip().rpartition("\n")[2] or "it was killed")
    except OSError as error:
        cause = str(error.strerror)
    if cause:
        raise Refused(
            f"the node does not have the image {image}, and cannot pull it ({cause[-400:]}); check "
            "the image's name and your `apptainer registry login` on the node, or pull it "
            "yourself and give the path of the .sif file"
        )


def main() -> None:
    program, image, name, env, account = json.load(sys.stdin)
    become(account)
    path = Path(name)
    partial = path.with_suffix(".partial")
    os.chdir(path.parent)
    with path.with_suffix(".lock").open("w") as lock:
        # The helper of an earlier agent may still be at work.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(exist_ok=True)
        env["APPTAINER_TMPDIR"] = env["APPTAINER_CACHEDIR"] = str(partial)
        # Apptainer must have a folder of settings. One that exists may hold the account's logins.
        if not (os.access(env["HOME"], os.W_OK) or os.path.isdir(f"{env['HOME']}/.apptainer")):
            env["APPTAINER_CONFIGDIR"] = str(partial)
        # As with Docker, only a registry on this host may do without TLS.
        plain = ["--no-https"] if _ON_LOOPBACK.match(image) else []
        command = [program, "--silent", "pull", *plain, f"{partial}/image.sif", f"docker://{image}"]
        try:
            if code := subprocess.call(command, env=env, timeout=_TIMEOUT_SECONDS):
                sys.exit(code)
            (partial / "image.sif").rename(path)
        except subprocess.TimeoutExpired:
            sys.exit("it took over an hour")
        finally:
            shutil.rmtree(partial, ignore_errors=True)


if __name__ == "__main__":
    main()
