"""This module keeps the state's file, and the lock that gives it to one acquirer."""

import contextlib
import hashlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from slacktide._formats.units import counted
from slacktide._host.home import exclusively, write_private
from slacktide.errors import Refused
from slacktide_acquirer.config import Settings
from slacktide_acquirer.state import FORMAT, AcquirerState

_FILE = "pool.json"


class _Header(msgspec.Struct):
    format: int


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return exclusively(
        folder / "pool.lock",
        f"another acquirer is already using {folder}: stop it first (SIGQUIT has it delete "
        "its nodes), or give this one its own name and state_dir",
    )


def read(folder: Path) -> AcquirerState | None:
    path = folder / _FILE
    try:
        content = path.read_bytes()
        found = msgspec.json.decode(content, type=_Header).format
        if found != FORMAT:
            raise Refused(
                f"{path} has format {found}, and this release reads {FORMAT}: upgrade Slacktide"
            )
        state = msgspec.json.decode(content, type=AcquirerState)
        if state.machines.keys() != state.pool.members.keys():
            raise ValueError("its two lists of nodes differ")
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Refused(
            f"{path} is damaged ({error}): restore it, or delete the pool's machines by hand and "
            "remove it"
        ) from None
    return state


def resume(settings: Settings) -> AcquirerState:
    """The stored state or a new one, fitted to settings that may have changed."""
    provider = settings.provider
    prefix = f"{settings.name}-{secrets.token_hex(3)}"
    state = read(settings.state_folder) or AcquirerState(prefix=prefix, provider=provider)
    if state.provider != provider and (alive := state.alive()):
        raise Refused(
            f"the pool still has {counted(len(alive), 'node')} from [acquirer.{state.provider}]: "
            "put that table back and run with --release, or give the new pool another name"
        )
    place = _place(settings)
    # A listing of the wrong place would pass for proof that the nodes are gone.
    if state.place not in ("", place) and (alive := state.alive()):
        raise Refused(
            f"the pool still has {counted(len(alive), 'node')} made with {state.place}: "
            "put that back, and run with --release before you change it"
        )
    made_with = msgspec.json.encode([settings.node, getattr(settings, provider)], enc_hook=int)
    recipe = hashlib.sha256(made_with).hexdigest()
    if recipe != state.recipe:
        state.kinds.clear()
    state.provider, state.place, state.recipe = provider, place, recipe
    state.problems.clear()
    return state


def _place(settings: Settings) -> str:
    if settings.process:
        folder = settings.process.work_dir
        return f"work_dir {folder}" if folder else "no work_dir"
    if settings.docker:
        host = os.environ.get("DOCKER_HOST")
        return f"DOCKER_HOST={host}" if host else "no DOCKER_HOST"
    return ""


def save(folder: Path, state: AcquirerState) -> None:
    write_private(folder / _FILE, msgspec.json.encode(state))


def steady_clock(state: AcquirerState) -> Callable[[], float]:
    """This clock starts at Unix time and is monotonic, so that no jump of the date moves it."""
    offset = max(time.time(), state.now) - time.monotonic()
    return lambda: offset + time.monotonic()
