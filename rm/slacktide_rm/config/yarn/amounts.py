"""This module reads numbers, capacities and resources as YARN writes them."""

import re

from slacktide.errors import InvalidInput
from slacktide_rm.config.values import shown
from slacktide_scheduler.settings import Absolute, Fraction, Weight

_NUMBER = r"[-+]?(?:[0-9]{1,19}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9])?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(i?)b?)?", re.IGNORECASE)
_RESOURCE_NAMES = {"memory-mb": "memory", "vcores": "cores"}


def number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise InvalidInput(f"{shown(text)} is not a number: write one like 25 or 12.5")
    return float(text)


def whole_number(text: str) -> int:
    value = number(text)
    if not value.is_integer():
        raise InvalidInput(f"{text} is not a whole number")
    return int(value)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InvalidInput(f"{shown(text)} is neither true nor false")
    return text.lower() == "true"


def is_stopped(text: str) -> bool:
    if text.upper() not in ("RUNNING", "STOPPED"):
        raise InvalidInput(f"{shown(text)} is neither RUNNING nor STOPPED")
    return text.upper() == "STOPPED"


def percentage(text: str) -> float:
    value = number(text.removesuffix("%").rstrip())
    if not 0 <= value <= 100:
        raise InvalidInput(f"{text} is not a percentage from 0 to 100")
    return abs(value) / 100


def user_limit_factor(text: str) -> float | None:
    value = number(text)
    if value < 0 and value != -1:
        raise InvalidInput(f"{text} is below 0: write a factor, or -1 for no limit")
    return None if value == -1 else abs(value)


def capacity(text: str) -> Fraction | Weight | Absolute:
    if text.startswith("["):
        relative = [value for value in _vector(text).values() if value.endswith(("%", "w"))]
        if not relative:
            return resources(text)
        text = relative[0]
    if not text.lower().endswith("w"):
        return Fraction(percentage(text))
    weight = number(text[:-1].rstrip())
    if not 0 <= weight <= 10_000:
        raise InvalidInput(f"the weight {text} is not from 0 to 10,000")
    return Weight(weight) if round(weight, 6) else Fraction(0)


def maximum_capacity(text: str) -> Fraction | Absolute:
    if re.fullmatch(r"-1(\.0*)?", text):
        return Fraction(1)
    most = capacity(text)
    if isinstance(most, Weight):
        raise InvalidInput("a maximum cannot be a weight: write a percentage or resources")
    if isinstance(most, Absolute):
        return scaled(most, 1) or Fraction(1)
    return most


def is_uneven(text: str) -> bool:
    """Whether this is like [memory=50%,vcores=2w], which no one share can say."""
    parts = set(_vector(text).values()) if text.startswith("[") else set()
    return len(parts) > 1 and any(part.endswith(("%", "w")) for part in parts)


def resources(text: str) -> Absolute:
    found = {name: _quantity(name, value) for name, value in _vector(text).items()}
    cores, memory_bytes = found.pop("cores", None), found.pop("memory", None)
    millicores = None if cores is None else cores * 1000
    return Absolute(millicores, memory_bytes, tuple(sorted(found.items())))


def scaled(amounts: Absolute, factor: float) -> Absolute | None:
    """As a limit. To YARN an amount of 0 is one left out, and so it is left out here."""

    def scale(amount: int | None) -> int | None:
        return max(1, int(round(amount * factor, 6))) if amount else None

    named = tuple((name, count) for name, amount in amounts.named if (count := scale(amount)))
    result = Absolute(scale(amounts.millicores), scale(amounts.memory_bytes), named)
    return None if result == Absolute() else result


def _vector(text: str) -> dict[str, str]:
    entries = [entry for entry in text.strip("[]").split(",") if entry.strip()]
    if not 0 < len(entries) <= 100 or any("=" not in entry for entry in entries):
        raise InvalidInput(f"{shown(text)} is not like [memory=10240,vcores=12]")
    vector = {}
    for entry in entries:
        typed, _, value = entry.partition("=")
        # yarn.io/gpu is what an agent offers as gpu.
        name = typed.strip().rpartition("/")[2].lower()
        vector[_RESOURCE_NAMES.get(name, name)] = value.strip()
    return vector


def _quantity(resource: str, text: str) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match or float(match[1]) < 0:
        raise InvalidInput(f"{shown(text)} is not an amount of {shown(resource)}")
    if not match[2]:
        return int(float(match[1]) * (2**20 if resource == "memory" else 1))
    # Unlike ours, YARN's G is a power of 1,000, and only Gi is a power of 1,024.
    unit: int = (1024 if match[3] else 1000) ** ("kmgtp".index(match[2].lower()) + 1)
    return int(float(match[1]) * unit)
