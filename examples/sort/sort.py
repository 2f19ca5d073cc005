"""Sorts lines by their bytes.

sort.py generate FOLDER [FILES [LINES]]    write files of LINES random lines each
sort.py sample FILE...                     a task: pick the boundaries between BUCKETS buckets
sort.py deal                               a task: deal the lines of SLACKTIDE_INPUT into buckets
sort.py sort                               a task: sort bucket number SLACKTIDE_TASK
sort.py join                               a task: print the buckets in order
"""

import os
import random
import shutil
import sys
from bisect import bisect_right
from itertools import islice
from pathlib import Path

SAMPLED_LINES = 1_000


def generate(folder: Path, files: int = 8, lines: int = 100_000) -> None:
    chance = random.Random(1)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(1, files + 1):
        records = (f"{chance.getrandbits(128):032x}\n" for _ in range(lines))
        (folder / f"records-{number}.txt").write_text("".join(records))


def sample(sources: list[str], buckets: int, work: Path) -> None:
    lines: list[bytes] = []
    for source in sources:
        with open(source, "rb") as file:
            lines += b"".join(islice(file, SAMPLED_LINES)).splitlines()
    lines.sort()
    work.mkdir(parents=True, exist_ok=True)
    places = (len(lines) * bucket // buckets for bucket in range(1, buckets))
    write_lines(work / "boundaries", [lines[place] for place in places if lines])


def deal(source: Path, task: str, work: Path) -> None:
    boundaries = read_lines(work / "boundaries")
    buckets: list[list[bytes]] = [[] for _ in range(len(boundaries) + 1)]
    for line in read_lines(source):
        buckets[bisect_right(boundaries, line)].append(line)
    for number, lines in enumerate(buckets, 1):
        write_lines(work / f"bucket-{number}-from-{task}", lines)


def sort(bucket: str, work: Path) -> None:
    lines = [line for part in work.glob(f"bucket-{bucket}-from-*") for line in read_lines(part)]
    write_lines(work / f"sorted-{bucket}", sorted(lines))


def join(buckets: int, work: Path) -> None:
    for bucket in range(1, buckets + 1):
        with (work / f"sorted-{bucket}").open("rb") as part:
            shutil.copyfileobj(part, sys.stdout.buffer)


def read_lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines()


def write_lines(path: Path, lines: list[bytes]) -> None:
    path.write_bytes(b"".join(line + b"\n" for line in lines))


if __name__ == "__main__":
    env = os.environ
    work = Path("work", env.get("SLACKTIDE_JOB", ""))
    match sys.argv[1:]:
        case ["generate", folder, *sizes]:
            generate(Path(folder), *map(int, sizes))
        case ["sample", *sources]:
            sample(sources, int(env["BUCKETS"]), work)
        case ["deal"]:
            deal(Path(env["SLACKTIDE_INPUT"]), env["SLACKTIDE_TASK"], work)
        case ["sort"]:
            sort(env["SLACKTIDE_TASK"], work)
        case ["join"]:
            join(int(env["BUCKETS"]), work)
        case _:
            sys.exit(__doc__)
