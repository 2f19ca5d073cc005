"""This module reads percentages, shares, access lists and addresses, as operators write them."""

import re
from collections.abc import Callable
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, TypeVar

from slacktide._formats.located import located
from slacktide._formats.names import check_name
from slacktide._formats.toml import plain_key
from slacktide._formats.units import parse_cores, parse_size
from slacktide._host.home import split_address
from slacktide.errors import InvalidInput
from slacktide_scheduler.settings import Absolute, AccessList, Fraction, Weight

MAX_NAMES = 1_000
DEFAULT_HTTP_PORT = 7460
DEFAULT_STORE_PORT = 7470

T = TypeVar("T")

_AMOUNT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(%|w|)")
_TABLE_EXAMPLE = '{ cores = 12, memory = "10G" }'
# Taken for a named resource, each of these would leave the one that was meant with no limit.
_MISNAMED = {
    **dict.fromkeys(("cpu", "cpus", "vcores"), "cores"),
    **dict.fromkeys(("mem", "ram", "memory_mb"), "memory"),
}


def parsed(key: str, value: object, parse: Callable[[Any], T]) -> T | None:
    with located(key):
        return None if value is None else parse(value)


def given(**values: object) -> dict[str, Any]:
    """Only what the file sets, so that each default stays in one place."""
    return {name: value for name, value in values.items() if value is not None}


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 110 else text[:107] + "..."


def above_zero(amount: float) -> float:
    if amount <= 0:
        raise InvalidInput("must be above 0: raise it, or leave the key out for its default")
    return float(amount)


def whole_above_zero(amount: int) -> int:
    above_zero(amount)
    return int(amount)


def at_least_a_second(seconds: float) -> float:
    if seconds < 1:
        raise InvalidInput("must be at least 1s: raise it, or leave the key out for its default")
    return float(seconds)


def percentage(value: object, *, or_else: str = "") -> float:
    match = _AMOUNT.fullmatch(str(value).strip())
    if not match:
        raise InvalidInput(f'{shown(value)} is not a percentage: write one like "60%"{or_else}')
    number = Decimal(match[1])
    if not match[2] and number:
        meant = (number * 100).normalize() if number <= 1 else number
        raise InvalidInput(f'{match[1]} has no unit: write a percentage like "{meant:f}%"{or_else}')
    if match[2] == "w":
        raise InvalidInput(f'only a share can be a weight: write a percentage like "60%"{or_else}')
    if number > 100:
        raise InvalidInput(f"{number}% is more than the whole: write at most 100%")
    return float(number / 100)


def limit(value: object) -> Fraction | Absolute:
    if isinstance(value, dict):
        return _absolute(value)
    return Fraction(percentage(value, or_else=f", or amounts like {_TABLE_EXAMPLE}"))


def share(value: object) -> Fraction | Weight | Absolute:
    if isinstance(value, dict):
        return _absolute(value)
    match = _AMOUNT.fullmatch(str(value).strip().lower())
    if match and match[2] == "w":
        return Weight(float(match[1])) if float(match[1]) else Fraction(0)
    others = f', a weight like "2w", or amounts like {_TABLE_EXAMPLE}'
    return Fraction(percentage(value, or_else=others))


def access_list(value: object) -> AccessList:
    entries = [value] if isinstance(value, str) else value
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise InvalidInput('write a list like ["ana", "@physics"], with @ in front of a group')
    if len(entries) > MAX_NAMES:
        raise InvalidInput(
            f"{len(entries):,} names is above the limit of {MAX_NAMES:,}: use a group"
        )
    names = {entry.strip() for entry in entries}
    groups = {name[1:] for name in names if name.startswith("@")}
    users = {name for name in names - {"*"} if not name.startswith("@")}
    for kind, members in (("user", users), ("group", groups)):
        for name in sorted(members):
            if "," in name:
                raise InvalidInput('put each name in quotes of its own, like ["ana", "@physics"]')
            check_name(name, kind)
    return AccessList("*" in names, frozenset(users), frozenset(groups))


def listen_address(text: str) -> str:
    return "{}:{}".format(*split_address(text))


def http_address(text: str) -> str:
    return _address(text, DEFAULT_HTTP_PORT)


def store_address(text: str) -> str:
    return _address(text, DEFAULT_STORE_PORT)


def _address(text: str, usual_port: int) -> str:
    host, port = split_address(text)
    return f"{host}:{usual_port if text.strip() == host else port}"


def store_location(text: str) -> str:
    """It must mean the same on every node, so it is neither relative nor in somebody's home."""
    if "\0" in text or not re.match(r"/|[A-Za-z][\w+.:-]*://", text := text.strip()):
        raise InvalidInput("write a folder's full path, or a URL like s3://bucket/checkpoints")
    return text


def advertised_address(text: str) -> str:
    address = listen_address(text)
    host, _, port = address.rpartition(":")
    if host in ("0.0.0.0", "[::]") or not int(port):
        raise InvalidInput(
            f"nobody can dial {address}: give the host and port by which nodes reach this server"
        )
    return address


def _absolute(table: dict[str, object]) -> Absolute:
    if not table:
        raise InvalidInput(f"the table is empty: write amounts like {_TABLE_EXAMPLE}")
    if len(table) > 100:
        raise InvalidInput(f"{len(table):,} resources is above the limit of 100")
    amounts: dict[str, int] = {}
    for name, amount in table.items():
        key = plain_key(name)
        if key not in ("cores", "memory"):
            amounts[name] = _named_amount(name, amount)
        elif key in amounts:
            raise InvalidInput(f"{key} is set twice")
        else:
            amounts[key] = (parse_cores if key == "cores" else parse_size)(str(amount))
    millicores, memory_bytes = amounts.pop("cores", None), amounts.pop("memory", None)
    return Absolute(millicores, memory_bytes, tuple(sorted(amounts.items())))


def _named_amount(name: str, amount: object) -> int:
    check_name(name, "resource")
    key = plain_key(name)
    if near := get_close_matches(_MISNAMED.get(key, key), ("cores", "memory"), cutoff=0.8):
        raise InvalidInput(f"unknown key {name!r}; did you mean {near[0]!r}?")
    if type(amount) is not int or not 0 <= amount <= 10**9:
        raise InvalidInput(f"{name} must be a whole number from 0 up, not {shown(amount)}")
    return amount
