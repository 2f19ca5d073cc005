"""This helper process prints the end of a user's output file, with that user's rights.

It reads a line of JSON with the path and the account. If it fails, it prints the cause instead.
"""

import json
import os
import stat
import sys

from slacktide_nodeagent.helpers import become

_END_BYTES = 4096


def main() -> None:
    path, account = json.loads(sys.stdin.buffer.readline())
    become(account)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(0, "it is not a regular file")
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        os.write(1, os.pread(file, _END_BYTES, max(os.fstat(file).st_size - _END_BYTES, 0)))
    except OSError as error:
        print(error.strerror, end="")
        sys.exit(1)


if __name__ == "__main__":
    main()
