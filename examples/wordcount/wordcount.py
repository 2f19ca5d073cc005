"""Counts words.

wordcount.py generate FOLDER [FILES [WORDS]]    write made-up texts, of WORDS words each
wordcount.py count                              a task: count the words in SLACKTIDE_INPUT
wordcount.py total                              a task: print the sums, the commonest first
"""

import json
import os
import random
import re
import sys
from collections import Counter
from pathlib import Path


def generate(folder: Path, files: int = 8, words: int = 200_000) -> None:
    chance = random.Random(1)
    vocabulary = ["".join(chance.choices("aeioubdklmnrst", k=2 + n % 7)) for n in range(5_000)]
    weights = [1 / rank for rank in range(1, len(vocabulary) + 1)]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(1, files + 1):
        text = chance.choices(vocabulary, weights, k=words)
        lines = (" ".join(text[start : start + 12]) + "\n" for start in range(0, words, 12))
        (folder / f"text-{number}.txt").write_text("".join(lines))


def count(source: Path, part: Path) -> None:
    with source.open(encoding="utf-8", errors="replace") as lines:
        counts = Counter(word for line in lines for word in re.findall(r"\w+", line.lower()))
    part.parent.mkdir(parents=True, exist_ok=True)
    part.write_text(json.dumps(counts))


def total(parts: Path) -> None:
    counts: Counter[str] = Counter()
    for part in parts.iterdir():
        counts.update(json.loads(part.read_text()))
    for word, number in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        print(number, word)


if __name__ == "__main__":
    work = Path("work", os.environ.get("SLACKTIDE_JOB", ""))
    match sys.argv[1:]:
        case ["generate", folder, *sizes]:
            generate(Path(folder), *map(int, sizes))
        case ["count"]:
            count(Path(os.environ["SLACKTIDE_INPUT"]), work / os.environ["SLACKTIDE_TASK"])
        case ["total"]:
            total(work)
        case _:
            sys.exit(__doc__)
