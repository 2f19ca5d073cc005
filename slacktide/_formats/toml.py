"""Reads job and configuration files into typed structs, with errors that name the key."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect

from slacktide._formats.located import located
from slacktide._formats.names import suggestion
from slacktide._formats.text import quoted
from slacktide._formats.units import format_size, parse_cores, parse_duration, parse_size
from slacktide.errors import InvalidInput

MAX_FILE_BYTES = 16 * 2**20

T = TypeVar("T")


class Duration(float):
    """A duration is a field written like "1h30m". It holds seconds."""


class Size(int):
    """A size is a field written like "2G". It holds bytes."""


class Cores(int):
    """This is a field written like 4 or 0.5. It holds millicores."""


_PARSERS: dict[type, Callable[[str], float]] = {
    Duration: parse_duration,
    Size: parse_size,
    Cores: parse_cores,
}
_TYPE_WORDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "object": "a table",
    "str": "text in quotes",
}
_SLIPS = {
    r"\r.": "save it with LF or CRLF line endings",
    r"^```": "remove the lines of backticks",
    r"^[^\"'#]*[\u00a0\u202f]": "replace the no-break space with a plain one",
    r"^[^\"'#]*[\u2018\u2019\u201c\u201d]": "replace the curly quotes with straight ones",
    r'^[^#=]*=\s*"[^"]*\\[^"\\nt]': "put text that has backslashes in 'single quotes'",
    r"^[^#=]*=\s*(True|False|TRUE|FALSE)\b": "write true or false in small letters",
    r"^[^#=]*=\s*(?!true|false)[\d.]*+[A-Za-z/%]": 'text needs quotes, as in "2G"',
}


def read_at_most(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if len(content) > limit:
        raise InvalidInput(f"{path} is larger than the limit of {format_size(limit)}")
    return content


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_at_most(path, MAX_FILE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text: save it as UTF-8") from None
    try:
        table = tomllib.loads(text)
        _check_integers(table)
        return table
    except ValueError as error:
        fault = str(error)[:200]
        raise InvalidInput(f"{path} is not valid TOML: {fault}{_cure(text, fault)}") from None
    except RecursionError:
        raise InvalidInput(f"{path} is nested too deeply") from None


def _cure(text: str, fault: str) -> str:
    """For slips that TOML's message does not name. The line is not shown: it may hold a secret."""
    if not (place := re.search(r"at line (\d+)", fault)):
        return ""
    number = int(place[1])
    line = text.split("\n", number)[number - 1][:1000]
    return next((f": {cure}" for slip, cure in _SLIPS.items() if re.search(slip, line)), "")


def _check_integers(value: object) -> None:
    """tomllib reads hexadecimal of any length, which Python then refuses to print."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_integers(item)
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("a whole number has more than 64 bits")


def convert(table: object, schema: type[T], source: object, *, under: str = "") -> T:
    """Build `schema`, a struct, from a table found in `source` under the dotted key `under`.

    Keys and choices may be typed in any letter case, and with - for _.
    """
    try:
        with located(source):
            return _struct(table, schema, under)
    except RecursionError:
        raise InvalidInput(f"{source} is nested too deeply") from None


def plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _struct(table: object, schema: type[T], where: str) -> T:
    """Convert field by field, since msgspec's own paths leave out the names of table entries."""
    if not isinstance(table, dict):
        raise InvalidInput(f"{where} must be a table, like [{where}]")
    fields = {field.encode_name: field for field in msgspec.structs.fields(cast(Any, schema))}
    prefix = f"{where}." if where else ""
    values: dict[str, object] = {}
    for typed_key, value in table.items():
        field = fields.get(plain_key(typed_key))
        if field is None:
            hint = suggestion(typed_key, fields) or f"; the keys here are {', '.join(fields)}"
            raise InvalidInput(f"unknown key {prefix + typed_key[:100]!r}{hint}")
        if field.name in values:
            raise InvalidInput(f"{prefix}{field.encode_name} is set twice")
        values[field.name] = _value(value, field.type, prefix + field.encode_name)
    for key, field in fields.items():
        if field.required and field.name not in values:
            raise InvalidInput(f"{prefix}{key} is missing")
    return schema(**values)


def _value(value: object, annotation: Any, where: str) -> object:
    kind = inspect.type_info(annotation)
    for option in kind.types if isinstance(kind, inspect.UnionType) else (kind,):
        match option:
            case inspect.StructType(cls=schema) if isinstance(value, dict) or option is kind:
                return _struct(value, schema, where)
            case inspect.DictType(value_type=inspect.StructType(cls=schema)):
                if not isinstance(value, dict):
                    raise InvalidInput(f"{where} must hold named tables, like [{where}.NAME]")
                return {key: _struct(item, schema, f"{where}.{key}") for key, item in value.items()}
            case inspect.EnumType(cls=choices):
                value = _choice(value, [member.value for member in choices], where)
            case inspect.LiteralType(values=literals):
                value = _choice(value, [str(literal) for literal in literals], where)
    try:
        return msgspec.convert(value, annotation, strict=False, dec_hook=_parse)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{where}: {_in_toml_words(str(error))}") from None


def _parse(kind: type, value: object) -> object:
    return kind(_PARSERS[kind](str(value)))


def _choice(value: object, choices: list[str], where: str) -> str:
    for choice in choices:
        if plain_key(choice) == plain_key(str(value)):
            return choice
    raise InvalidInput(f"{where} must be one of {', '.join(choices)}, not {quoted(value)}")


def _in_toml_words(message: str) -> str:
    message = re.sub(r" - at `.*`$| \| null", "", message).replace("Expected", "expected")
    return re.sub(r"`([^`]*)`", lambda types: _named(types[1]), message)


def _named(types: str) -> str:
    return " or ".join(_TYPE_WORDS.get(name, name) for name in types.split(" | "))
