"""This module reads the URL of a journal. It may hold a password, so no message quotes it."""

import re
from dataclasses import dataclass, field

from slacktide.errors import InvalidInput

_URL = re.compile(
    r"postgres(?:ql)?://(?:[^@/?]*@)?(?P<hosts>[^@/?]*)(?P<name>/[^@?]*)?(?:\?[^@]*)?", re.I
)
_HOST = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.%-]*)(?::[0-9]{1,5})?"


@dataclass(frozen=True, slots=True)
class JournalUrl:
    secret: str = field(repr=False)
    # With no user, password or parameters.
    shown: str

    def __str__(self) -> str:
        return self.shown


def parse_journal_url(text: str) -> JournalUrl:
    """Strict, since libpq takes the rest of a password with a stray @ or / for a host's name."""
    url = _URL.fullmatch(text.strip())
    if not (
        url
        and url[0].isprintable()
        and re.fullmatch(f"{_HOST}(?:,{_HOST})*", url["hosts"])
        and "=" not in (url["name"] or "")
    ):
        raise InvalidInput(
            'write a URL like "postgresql://USER:PASSWORD@HOST/DATABASE", with %40 for @, %2F for '
            "/ and %3F for ? in its parts; or leave the key out, for SQLite"
        )
    return JournalUrl(
        f"postgresql://{url[0].partition('://')[2]}",
        f"postgresql://{url['hosts']}{url['name'] or ''}",
    )
