"""This helper process reads the inputs of one attempt.

It answers each line of JSON on its standard input with one on its standard output. The first
line says whose it is. It loads its libraries, and only then takes on that user's account and
environment, so the installation need not be readable by users. That is also why it imports two
modules that the libraries would load only later. The agent keeps the time.
"""

import concurrent.futures.thread  # noqa: F401
import contextlib
import encodings.idna  # noqa: F401
import errno
import functools
import json
import os
import resource
import ssl
import sys
from collections.abc import Iterable
from typing import Any

import fsspec

from slacktide_nodeagent.helpers import become
from slacktide_nodeagent.inputs.retries import underlying, with_retries
from slacktide_nodeagent.inputs.sources import scrubbed
from slacktide_nodeagent.keeper.variables import with_usable_paths

# What the various file systems call a value that changes with a file's contents.
_STAMPS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "Digest", "sha", "CRC"),
    *("mtime", "Last-Modified", "LastModified", "last_modified", "updated", "modify"),
)
_WEB = ("http://", "https://")


def main() -> None:
    # A library that prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    requests = map(json.loads, sys.stdin)
    user = next(requests)
    _load_drivers(user["sources"])
    _become(user["account"], user["env"], user["path_variables"])
    print("{}", file=answers)
    for request in requests:
        source = request["source"]
        try:
            # Other drivers, such as s3fs, try again by themselves.
            if source.lower().startswith(_WEB):
                serve = functools.partial(_serve, request)
                answer = with_retries(serve, request["timeout_seconds"])
            else:
                answer = _serve(request)
        # Each driver has errors of its own.
        except Exception as error:
            cause = scrubbed(_cause(error), source)[:500]
            answer = {"error": cause, "missing": _is_missing(error, request)}
        print(json.dumps(answer), file=answers)


def _serve(request: dict[str, Any]) -> dict[str, Any]:
    if "into" in request:
        return _download(request["source"], request["into"], request["limit_bytes"])
    return _describe(request["source"])


def _is_missing(error: Exception, request: dict[str, Any]) -> bool:
    """Whether the input cannot be had on this node, though another may do better."""
    if not isinstance(error, OSError):
        return False
    is_absent = request["source"].startswith("/") and "into" not in request
    return is_absent or error.errno in (errno.ENOSPC, errno.EDQUOT)


def _load_drivers(sources: Iterable[str]) -> None:
    parts = (part for source in sources if source[0] != "/" for part in source.split("::"))
    for protocol in {"file", *(part.partition("://")[0].lower() for part in parts)}:
        # A driver that is missing is reported when it is used.
        with contextlib.suppress(ImportError, ValueError):
            fsspec.get_filesystem_class(protocol)


def _become(
    account: dict[str, Any] | None, env: dict[str, str], needs: dict[str, list[str]]
) -> None:
    become(account)
    os.environ.clear()
    os.environ.update(with_usable_paths(env, needs))
    fsspec.config.conf.clear()
    with contextlib.suppress(OSError):
        default = os.path.expanduser("~/.config/fsspec")
        fsspec.config.set_conf_files(env.get("FSSPEC_CONFIG_DIR", default), fsspec.config.conf)
    fsspec.config.set_conf_env(fsspec.config.conf)


def _locate(source: str) -> tuple[Any, str]:
    if source.startswith("/"):
        return fsspec.filesystem("file"), source
    scheme, _, rest = source.partition("://")
    source = f"{scheme.lower()}://{rest}"
    if not source.startswith(_WEB):
        return tuple(fsspec.url_to_fs(source))
    import aiohttp

    options = dict(fsspec.config.conf.get(scheme.lower(), {}))
    # aiohttp would give up on any download after five minutes.
    session = {"timeout": aiohttp.ClientTimeout(), "trust_env": True}
    options["client_kwargs"] = session | options.get("client_kwargs", {})
    options["headers"] = {"Accept-Encoding": "identity"} | options.get("headers", {})
    # Quoting a signed URL again would break its signature.
    options.setdefault("encoded", source.isascii() and " " not in source)
    if os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        options.setdefault("ssl", ssl.create_default_context())
    return fsspec.filesystem("http", **options), source


def _describe(source: str) -> dict[str, Any]:
    filesystem, path = _locate(source)
    if source.startswith("/"):
        path = os.path.realpath(path)
        if os.path.exists(path) and not os.access(path, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return _version(filesystem, path)


def _version(filesystem: Any, path: str) -> dict[str, Any]:
    info = filesystem.info(path)
    if info["type"] != "file":
        raise ValueError("it is not a file, and only files can be copied to the cache")
    stamps = [str(info[name]) for name in _STAMPS if info.get(name)]
    return {"size": info.get("size"), "stamp": " ".join(stamps)}


def _download(source: str, into: str, limit_bytes: int) -> dict[str, Any]:
    filesystem, path = _locate(source)
    # A driver may read in several requests, and so join parts of two versions. HTTP makes one.
    before = None if source.lower().startswith(_WEB) else _version(filesystem, path)
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    soft = limit_bytes if hard == resource.RLIM_INFINITY else min(limit_bytes, hard)
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    with open(into, "wb") as file:
        try:
            filesystem.get_file(path, into)
        except OSError as error:
            # The agent says what is wrong, from the size.
            if error.errno != errno.EFBIG or soft != limit_bytes:
                raise
        if before:
            filesystem.invalidate_cache()
            if _version(filesystem, path) != before:
                raise ValueError("it changed while it was being copied")
        os.fsync(file.fileno())
    return {}


def _cause(error: BaseException) -> str:
    error = underlying(error)
    if isinstance(status := getattr(error, "status", None), int):
        return f"the server answered {status} {getattr(error, 'message', '')}".strip()
    if type(error).__name__ == "ClientPayloadError":
        return "the download was cut short"
    if isinstance(error, FileNotFoundError):
        return "it was not found"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


if __name__ == "__main__":
    main()
