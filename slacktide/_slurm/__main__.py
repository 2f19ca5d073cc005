"""Runs the command that a launcher is named for. Its path is the first argument.

Engines start these commands often and give them little time, so none of them imports click.
"""

import signal
import sys
from pathlib import Path

from slacktide._formats.text import is_utf8
from slacktide._host.startup import drop_output, import_for_good, prepare_standard_streams
from slacktide._slurm.options import Answer, cause_of, warn
from slacktide.errors import InvalidInput, SlacktideError


def _run(launcher: Path, arguments: list[str]) -> int:
    # A step passes its arguments on as they are.
    if launcher.name != "srun" and not all(map(is_utf8, arguments)):
        raise InvalidInput("an argument is not UTF-8 text: rename or convert it")
    command = import_for_good(f"slacktide._slurm.{launcher.name}")
    try:
        return int(command.main(arguments))
    except Answer as answer:
        print(answer)
        return 0
    finally:
        sys.stdout.flush()


def main() -> int:
    del sys.argv[0]
    launcher = Path(sys.argv[0])
    prepare_standard_streams()
    try:
        return _run(launcher, sys.argv[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        drop_output()
        return 128 + signal.SIGPIPE
    except (SlacktideError, OSError) as error:
        warn([cause_of(error)], "error")
        return 1


if __name__ == "__main__":
    sys.exit(main())
