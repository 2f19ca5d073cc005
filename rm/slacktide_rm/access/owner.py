"""A server leaves credentials in its home, for the commands and agents that share it."""

import contextlib
from dataclasses import replace

import structlog

from slacktide._host.account import account_name
from slacktide._host.home import (
    CLIENT_FILE,
    NODE_FILE,
    Credentials,
    home,
    load_credentials,
    save_credentials,
)
from slacktide.errors import AccessDenied
from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.access.tokens import Identity, Role, Tokens

log = structlog.get_logger()


async def leave_credentials(tokens: Tokens, tls: ServerIdentity, address: str) -> None:
    # The client's file comes last, since its appearance tells scripts that all is ready.
    owners = {NODE_FILE: Identity(Role.NODE, ""), CLIENT_FILE: Identity(Role.ADMIN, account_name())}
    for name, identity in owners.items():
        path = home() / name
        try:
            token = load_credentials(path).token
        except (FileNotFoundError, AccessDenied):
            token = None
        if token is None or tokens.identify(token) != identity:
            if path.exists():
                kept = path.replace(path.with_suffix(".previous.json"))
                log.warning("these credentials were for something else, and are kept", path=kept)
            token = await tokens.issue(identity)
        save_credentials(path, Credentials(address, token, tls.authority_pem, tls.name))


def leave_address(address: str) -> None:
    for path in (home() / NODE_FILE, home() / CLIENT_FILE):
        with contextlib.suppress(OSError, AccessDenied):
            save_credentials(path, replace(load_credentials(path), server=address))
