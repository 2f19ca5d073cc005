"""The address of the HTTP listener, as the configuration gives it."""

from slacktide._home import split_address

DEFAULT_HTTP_PORT = 7460


def http_address(text: str) -> str:
    host, port = split_address(text)
    return f"{host}:{DEFAULT_HTTP_PORT if text.strip() == host else port}"
