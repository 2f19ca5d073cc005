"""Works out how far and how fast cabs drove, from their GPS logs. It needs only Python.

    trips.py generate FOLDER     write made-up logs of five cabs
    trips.py map FOLDER          measure the log in SLACKTIDE_INPUT, and save the result in FOLDER
    trips.py reduce FOLDER       print the table of all results in FOLDER

A log is one cab's fixes in any order, each a line of `latitude longitude occupied unix_seconds`.
"""

import json
import math
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

EARTH_RADIUS_KM = 6371
# A longer gap is a break in the log, and a faster step is a glitch.
MAX_STEP_SECONDS = 300
MAX_KMH = 150

_MAX_LINE = 1_000
_FORMAT = "latitude longitude occupied unix_seconds"
_HEADINGS = ("lat", "lon|lng", "occ|fare", "time|unix|sec|epoch")


class BadLog(Exception):
    pass


class Fix(NamedTuple):
    """A fix is where a cab was at one time."""

    at: float
    latitude: float
    longitude: float


def read_fixes(path: Path) -> Iterator[Fix]:
    """Takes a log as a spreadsheet saves it too: with a title, headings, commas or semicolons."""
    order, found = [0, 1, 2, 3], False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
            where = f"{path}, line {number}"
            if "\0" in line:
                raise BadLog(f"{path} is not UTF-8 text: save it as UTF-8")
            if len(line) == _MAX_LINE:
                raise BadLog(f"{where} is longer than the limit of {_MAX_LINE:,} characters")
            fields = _split(line)
            if not fields or (fields[0].startswith("#") and not _holds_data(fields)):
                continue
            if headings := _order_of(fields):
                order = headings
            elif found or _holds_data(fields):
                found = True
                yield _fix(fields, order, where)
    if not found:
        raise BadLog(f"{path} has no GPS fix: each line must be `{_FORMAT}`")


def _split(line: str) -> list[str]:
    bare = line.replace('"', "").strip()
    # Beside another separator, a comma between digits is a decimal point.
    if re.search(r"[;|\t]|[0-9] +-?[0-9]", bare):
        bare = re.sub(r"(?<=[0-9]),(?=[0-9])", ".", bare)
    return re.findall(r"[^\s,;|]+", bare)


def _holds_data(fields: list[str]) -> bool:
    """Unlike a title, even a damaged fix is mostly numbers."""
    numbers = [field for field in fields if re.fullmatch(r"[-+\u2212]?[\d.]+([eE].\d+)?", field)]
    return len(numbers) >= 2 and len(numbers) * 2 > len(fields)


def _order_of(fields: list[str]) -> list[int] | None:
    """Where the four columns are, if this line holds their headings."""
    if not fields[0][0].isalpha():
        return None
    places = [
        [place for place, field in enumerate(fields) if re.match(heading, field, re.IGNORECASE)]
        for heading in _HEADINGS
    ]
    return [matches[0] for matches in places] if all(places) else None


def _fix(fields: list[str], order: list[int], where: str) -> Fix:
    try:
        latitude, longitude, _, at = (fields[place].replace("\u2212", "-") for place in order)
        fix = Fix(float(at), float(latitude), float(longitude))
    except (ValueError, IndexError):
        raise BadLog(f"{where}: expected `{_FORMAT}`, not {' '.join(fields)[:60]!r}") from None
    if not (abs(fix.latitude) <= 90 and abs(fix.longitude) <= 180):
        raise BadLog(f"{where}: {latitude} {longitude} is not a latitude and then a longitude")
    if not 0 <= fix.at < 1e10:
        raise BadLog(f"{where}: {at!r} is not a time in Unix seconds, like 1211018430")
    return fix


def great_circle_km(start: Fix, end: Fix) -> float:
    north = math.radians(end.latitude - start.latitude)
    east = math.radians(end.longitude - start.longitude)
    narrowing = math.cos(math.radians(start.latitude)) * math.cos(math.radians(end.latitude))
    haversine = math.sin(north / 2) ** 2 + narrowing * math.sin(east / 2) ** 2
    return 2 * EARTH_RADIUS_KM * math.asin(math.sqrt(min(haversine, 1)))


def measure(fixes: Iterable[Fix]) -> tuple[float, float]:
    """Kilometres and seconds, over the steps between fixes that can be believed."""
    total_km = total_seconds = 0.0
    for start, end in pairwise(sorted(fixes, key=lambda fix: fix.at)):
        km, seconds = great_circle_km(start, end), end.at - start.at
        if 0 < seconds <= MAX_STEP_SECONDS and km / seconds * 3600 <= MAX_KMH:
            total_km += km
            total_seconds += seconds
    return total_km, total_seconds


def cab_name(log: Path) -> str:
    """The Cabspotting project names its logs new_CAB.txt."""
    return log.stem.removeprefix("new_")


def save_part(log: Path, fixes: Iterable[Fix], folder: Path) -> None:
    km, seconds = measure(fixes)
    part = {"cab": cab_name(log), "km": km, "seconds": seconds}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{log.name}.json").write_text(json.dumps(part))


def table(folder: Path) -> str:
    parts = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    rows = [("Cab", "km", "Mean km/h")]
    for part in sorted(parts, key=lambda part: part["cab"]):
        speed = f"{part['km'] / part['seconds'] * 3600:.2f}" if part["seconds"] else "-"
        name = part["cab"] if part["cab"].isprintable() else ascii(part["cab"])
        rows.append((name, f"{part['km']:.1f}", speed))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{cab:{width}}  {km:>8}  {speed:>9}" for cab, km, speed in rows)


def generate(folder: Path, fixes: int = 20_000) -> None:
    """Random drives around San Francisco, the same each time."""
    folder.mkdir(parents=True, exist_ok=True)
    for cab in ("amber", "birch", "cedar", "delta", "ember"):
        chance = random.Random(cab)
        latitude, longitude, at = 37.77, -122.42, 1_211_018_400
        stride, lines = chance.uniform(0.002, 0.004), []
        for _ in range(fixes):
            latitude += chance.gauss(0, stride) + (37.77 - latitude) / 50
            longitude += chance.gauss(0, stride) + (-122.42 - longitude) / 50
            at += chance.randint(40, 80) if chance.random() < 0.99 else 3600
            lines.append(f"{latitude:.5f} {longitude:.5f} {chance.randint(0, 1)} {at}\n")
        (folder / f"{cab}.txt").write_text("".join(lines))


def main(arguments: list[str]) -> None:
    match arguments:
        case ["generate", folder]:
            generate(Path(folder))
        case ["map", folder]:
            log = Path(os.environ["SLACKTIDE_INPUT"])
            save_part(log, read_fixes(log), Path(folder))
        case ["reduce", folder]:
            print(table(Path(folder)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (BadLog, OSError) as error:
        sys.exit(str(error))
