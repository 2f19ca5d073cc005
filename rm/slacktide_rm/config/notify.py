"""This module reads how the server sends messages, and decides who may get them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from slacktide._formats.text import quoted
from slacktide.errors import InvalidInput
from slacktide_rm.config.keys import NotifyTable

# Narrower than mail allows. With % ! or quotes an address can name a further host, with | or / a
# program or a file, and with a leading - an option.
_LOCAL_PART = r"\w[\w.+'-]{0,63}"
_DOMAIN = r"[A-Za-z0-9][A-Za-z0-9.-]{0,180}"
_ADDRESS = re.compile(rf"{_LOCAL_PART}(@{_DOMAIN})?", re.ASCII)
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", re.ASCII)


@dataclass(frozen=True, slots=True)
class MailServer:
    host: str
    port: int
    encryption: str
    login: str
    password_file: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Notifier:
    """A notifier is the operator's way of sending messages, with the addresses that it serves."""

    # A mail server, or a command.
    via: MailServer | Sequence[str]
    sender: str
    domain: str
    addresses: Mapping[str, str]
    allow: Collection[str]

    def own_address(self, user: str) -> str | None:
        named = f"{user}@{self.domain}" if self.domain and "@" not in user else user
        address = self.addresses.get(user, named)
        return address if _ADDRESS.fullmatch(address) else None

    def allowed(self, user: str, asked: str) -> str | None:
        """The address that `asked` stands for, if this user may have messages sent there."""
        own = self.own_address(user)
        if own and asked.lower() in (user.lower(), own.lower()):
            return own
        address = f"{asked}@{self.domain}" if self.domain and "@" not in asked else asked
        _, at, domain = address.lower().partition("@")
        is_listed = address.lower() in self.allow or at + domain in self.allow
        return address if is_listed and _ADDRESS.fullmatch(address) else None

    def recipients(self, user: str, asked: Sequence[str]) -> list[str]:
        """The user's own address stands in for any that is not allowed."""
        own = self.own_address(user)
        found = [self.allowed(user, address) or own for address in asked] or [own]
        return sorted({address for address in found if address})


def read_notifier(table: NotifyTable, folder: Path) -> Notifier:
    if bool(table.smtp) == bool(table.command):
        raise InvalidInput("notify: give either smtp or command")
    if table.command and (table.encryption or table.login or table.password_file):
        raise InvalidInput("notify: encryption, login and password_file go with smtp, not command")
    domain = (table.domain or "").strip().removeprefix("@")
    if domain and not re.fullmatch(_DOMAIN, domain):
        raise InvalidInput(f"notify.domain: {quoted(domain)} is not a domain, like example.org")
    allow = [entry.strip().lower() for entry in table.allow]
    for entry in allow:
        if not re.fullmatch(f"({_LOCAL_PART})?@{_DOMAIN}", entry, re.ASCII):
            raise InvalidInput(
                f"notify.allow: {quoted(entry)} is neither an address nor like @example.org"
            )
    sender = table.sender or (f"slacktide@{domain}" if domain else "slacktide")
    return Notifier(
        via=_command(table.command, folder) if table.command else _mail_server(table, folder),
        sender=_address("sender", sender),
        domain=domain,
        addresses={user: _address("addresses", text) for user, text in table.addresses.items()},
        allow=frozenset(allow),
    )


def _address(key: str, text: str) -> str:
    if not _ADDRESS.fullmatch(text.strip()):
        raise InvalidInput(f"notify.{key}: {quoted(text)} is not an address, like ana@example.org")
    return text.strip()


def _command(words: Sequence[str], folder: Path) -> list[str]:
    if not words[0] or any("\0" in word for word in words):
        raise InvalidInput("notify.command: give a program and its arguments")
    return [str(folder.absolute() / words[0]) if "/" in words[0] else words[0], *words[1:]]


def _mail_server(table: NotifyTable, folder: Path) -> MailServer:
    found = _HOST_AND_PORT.fullmatch((table.smtp or "").strip())
    if not found or not 0 < int(found[2]) < 2**16:
        raise InvalidInput("notify.smtp: write HOST:PORT, like mail.example.org:587")
    host = found[1].strip("[]")
    is_loopback = bool(re.fullmatch(r"localhost|::1|127(\.[0-9]+){3}", host))
    encryption = table.encryption or ("none" if is_loopback else "starttls")
    if bool(table.login) != bool(table.password_file):
        raise InvalidInput("notify: give both login and password_file, or neither")
    if table.login and encryption == "none" and not is_loopback:
        raise InvalidInput("notify.encryption: with none, the password would travel in the clear")
    password_file = str(folder.absolute() / table.password_file) if table.password_file else ""
    return MailServer(host, int(found[2]), encryption, table.login or "", password_file)
