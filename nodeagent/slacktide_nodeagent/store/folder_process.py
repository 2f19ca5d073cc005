"""The process that moves some folders to or from the store. Killing its group aborts that.

It reads a line of JSON that names the folders. To put them, it waits for one more line, and
answers with their size. It then reads a line with the route, and answers when it is done. Any
answer may be an error instead.
"""

import json
import os
import signal
import sys
import threading
from typing import Any

from slacktide._formats.blobs import StoreFailed, cipher_class
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.store import transport
from slacktide_nodeagent.store.folders import Folder, Packer, unpack


def main() -> None:
    # A library that prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # Now, while there is nothing else to do.
    cipher_class()
    order = _hear()
    folders = {
        name: Folder(**fields | {"account": fields["account"] and Account(**fields["account"])})
        for name, fields in order["folders"].items()
    }
    answer = {}
    try:
        if order["put"]:
            _hear()
            packer = Packer(folders)
            print(json.dumps({"size": packer.size}), file=answers)
            with transport.writing(_hear_route(), sync=order["sync"]) as sealer:
                packer.pack(sealer)
        else:
            with transport.reading(_hear_route()) as unsealer:
                unpack(unsealer, folders)
    except StoreFailed as error:
        answer = {"error": str(error), "kind": type(error).__name__}
    print(json.dumps(answer), file=answers)


def _hear() -> Any:
    return json.loads(sys.stdin.readline() or sys.exit())


def _hear_route() -> transport.Route:
    route = transport.Route(**_hear())
    threading.Thread(target=_end_with_the_agent, daemon=True).start()
    return route


def _end_with_the_agent() -> None:
    try:
        os.read(0, 1)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
