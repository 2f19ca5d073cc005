"""The commands of docs/operating.md, by section."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_STEP = re.compile(r"^(\w+)@(\w+)[#$] (.*)\n((?:(?!\w+@\w+[#$] ).*\n)*)", re.MULTILINE)


def steps(heading=""):
    """Each is who types it, on which host, the command, and what it prints."""
    text = (CHECKOUT / "docs" / "operating.md").read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    blocks = re.findall(r"```console\n(.*?)```", text, re.S)
    return [step for block in blocks for step in _STEP.findall(block)]


def shows(expected, shown):
    pattern = ".*".join(re.escape(part.strip()) for part in expected.split("..."))
    return any(re.fullmatch(pattern, " ".join(line.split())) for line in shown.splitlines())
