"""The record of what is public, and the rule for what may change.

Each line is `subject: fact; fact`. A release may add subjects and facts, and may take none away.
`required` is the exception: it may go, and may come only with a parent that is new too. A subject's
parent is the subject less its last word.
"""

from pathlib import Path

FOLDER = Path(__file__).with_name("surface")
REQUIRED = "required"
_HEADING = "# Written by `python -m tests.compatibility`. See ../record.py.\n"


def gathered(facts):
    """From tuples of a subject and its facts, in which a false one stands for none."""
    surface = {}
    for subject, *about in facts:
        surface.setdefault(subject, set()).update(filter(None, about))
    return surface


def need(required):
    return REQUIRED if required else "optional"


def read(area, folder=FOLDER):
    path = folder / f"{area}.txt"
    lines = path.read_text().splitlines()[1:] if path.exists() else []
    parts = (line.partition(": ") for line in lines)
    return gathered((subject, *facts.split("; ")) for subject, _, facts in parts)


def breaks(recorded, current):
    found = []
    for subject, facts in recorded.items():
        if subject not in current:
            found.append(f"{subject} is gone")
        elif lost := facts - current[subject] - {REQUIRED}:
            found.append(f"{_line(subject, lost)} has become: {_joined(current[subject] - facts)}")
    for subject in current.keys() - recorded.keys():
        if REQUIRED in current[subject] and subject.rpartition(" ")[0] in recorded:
            found.append(f"{subject} is new, so it cannot be required")
    return sorted(found)


def additions(recorded, current):
    return [
        _line(subject, facts - recorded.get(subject, set()))
        for subject, facts in sorted(current.items())
        if subject not in recorded or facts - recorded[subject]
    ]


def update(area, current, *, unreleased=False, folder=FOLDER):
    """Record what is new. If anything broke, write nothing and return what did."""
    recorded = {} if unreleased else read(area, folder)
    if broken := breaks(recorded, current):
        return broken
    lines = (
        _line(name, facts | recorded.get(name, set())) for name, facts in sorted(current.items())
    )
    (folder / f"{area}.txt").write_text(_HEADING + "\n".join(lines) + "\n")
    return []


def _line(subject, facts):
    return f"{subject}: {_joined(facts)}" if facts else subject


def _joined(facts):
    return "; ".join(sorted(facts)) or "nothing"
