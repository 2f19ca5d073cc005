"""This helper process reads the ends of a user's output files, with that user's rights.

It reads lines of JSON: the account, and then any number of paths. It answers each path with a line
that holds the file's end in hex, and the cause if that cannot be read.
"""

import json
import os
import stat
import sys

from slacktide_nodeagent.helpers import become

_END_BYTES = 4096


def _end_of(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(0, "it is not a regular file")
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return os.pread(file, _END_BYTES, max(os.fstat(file).st_size - _END_BYTES, 0))
    finally:
        os.close(file)


def main() -> None:
    become(json.loads(sys.stdin.buffer.readline()))
    for line in sys.stdin.buffer:
        try:
            answer = [_end_of(json.loads(line)).hex(), ""]
        except OSError as error:
            answer = ["", str(error.strerror)]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
