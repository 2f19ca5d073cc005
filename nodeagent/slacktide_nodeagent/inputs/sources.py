"""This module words an input's path or URL for messages and file names."""

import re
from urllib.parse import unquote

_MAX_NAME_BYTES = 255
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://\S*")
# What follows a colon and is not a port is a password, even if it has a / that needed quoting.
_LOGIN = re.compile(r"(?<=://)(?:[^/?#]*|[^/?#:\[]*:(?!:|[0-9]*[/?#])[^@]{1,200})@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)


def file_name(source: str) -> str:
    """What the copy is called, since many programs go by a file's extension."""
    path = source if source.startswith("/") else unquote(shown(source.partition("::")[0]))
    name = path.rpartition("/")[2]
    name = name.replace("\0", "").encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    return name if name.strip(".") else "input"


def shown(source: str) -> str:
    """Without the parts of a URL that may be secret: its login and its query."""
    return source if source.startswith("/") else _QUERY.sub("", _LOGIN.sub("", source))


def scrubbed(message: str, source: str) -> str:
    """A library's message about `source`, with no URL's secrets in it."""
    message = _URL_IN_TEXT.sub(lambda url: shown(url[0]), message.replace(source, shown(source)))
    if not source.startswith("/"):
        for part in (*_LOGIN.findall(source), *_QUERY.findall(source)):
            for secret in re.findall(r"[:=]([^&@#]{4,})", part):
                message = message.replace(secret, "***").replace(unquote(secret), "***")
        for login in _LOGIN.findall(source):
            # A library takes the start of such a password for a port, and the rest for a path.
            for piece in re.findall(r"[^/?#@]{4,}", login.partition(":")[2]):
                message = message.replace(piece, "***")
    return message
