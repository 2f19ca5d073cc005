"""Keeps the login to the Compose cluster from replacing one to any other."""

import hashlib
from pathlib import Path

from slacktide._host.home import CLIENT_FILE, NODE_FILE, home, make_private_folder, save_credentials
from slacktide._rpc.invite import redeem
from slacktide.errors import Refused

_RECEIPT_FILE = "compose-login"


def log_in(invite: str, project: str) -> Path:
    """Returns the home that has the credentials."""
    for folder in _homes(project):
        taken = any((folder / name).exists() for name in (CLIENT_FILE, NODE_FILE))
        if not taken or _is_ours(folder, project):
            make_private_folder(home())
            save_credentials(make_private_folder(folder) / CLIENT_FILE, redeem(invite))
            (folder / _RECEIPT_FILE).write_text(_receipt(folder, project))
            return folder
    raise Refused(f"{home()} is logged in to other clusters: set SLACKTIDE_HOME to a new folder")


def log_out(project: str) -> None:
    for folder in _homes(project):
        if _is_ours(folder, project):
            (folder / CLIENT_FILE).unlink()
            (folder / _RECEIPT_FILE).unlink()


def _homes(project: str) -> list[Path]:
    return [home(), home() / f"compose-{project}"]


def _is_ours(folder: Path, project: str) -> bool:
    try:
        return (folder / _RECEIPT_FILE).read_text() == _receipt(folder, project)
    except FileNotFoundError:
        return False


def _receipt(folder: Path, project: str) -> str:
    return f"{project} {hashlib.sha256((folder / CLIENT_FILE).read_bytes()).hexdigest()}\n"
