"""Runs the demo's map task, that of trips.py, slowly for as long as a file exists.

At full speed a log takes a fraction of a second, and there would be nothing to watch or move.
With --checkpoint self, it saves what it has read when it is told to stop, and goes on from there.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from slacktide._demo.trips import BadLog, Fix, read_fixes, save_part

_FIXES_PER_PAUSE = 200
_PAUSE_SECONDS = 0.1


def _read_on(read: list[Fix], fixes: Iterable[Fix], brake: Path) -> None:
    for fix in islice(fixes, len(read), None):
        if len(read) % _FIXES_PER_PAUSE == 0 and brake.exists():
            time.sleep(_PAUSE_SECONDS)
        read.append(fix)
    while brake.exists():
        time.sleep(_PAUSE_SECONDS)


def _kept_in(file: Path) -> list[Fix]:
    """The fixes that were saved there. SIGTERM saves the list again, as it is by then."""
    read = [Fix(*fix) for fix in json.loads(file.read_text())] if file.exists() else []

    def save(*_: object) -> None:
        file.write_text(json.dumps(read))
        sys.exit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, save)
    return read


if __name__ == "__main__":
    log, folder, brake = map(Path, (os.environ["SLACKTIDE_INPUT"], *sys.argv[1:]))
    checkpoint = os.environ.get("SLACKTIDE_CHECKPOINT")
    fixes = _kept_in(Path(checkpoint, "fixes.json")) if checkpoint else []
    try:
        _read_on(fixes, read_fixes(log), brake)
        save_part(log, fixes, folder)
    except (BadLog, OSError) as error:
        sys.exit(str(error))
