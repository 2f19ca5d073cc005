"""Runs the demo's map task, that of trips.py, slowly for as long as a file exists.

At full speed a log takes a fraction of a second, and there would be nothing to watch or suspend.
"""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from slacktide._demo.trips import BadLog, Fix, read_fixes, save_part

_FIXES_PER_PAUSE = 200
_PAUSE_SECONDS = 0.1


def _paced(fixes: Iterable[Fix], brake: Path) -> Iterator[Fix]:
    for number, fix in enumerate(fixes):
        if number % _FIXES_PER_PAUSE == 0 and brake.exists():
            time.sleep(_PAUSE_SECONDS)
        yield fix
    while brake.exists():
        time.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    log, folder, brake = map(Path, (os.environ["SLACKTIDE_INPUT"], *sys.argv[1:]))
    try:
        save_part(log, _paced(read_fixes(log), brake), folder)
    except (BadLog, OSError) as error:
        sys.exit(str(error))
