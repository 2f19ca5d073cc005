"""An image is a folder that only the agent can enter, with a manifest and CRIU's files."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slacktide_nodeagent.keeper.checkpoint.needs import NodeNeeds
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove

# A core file has two magic numbers and a length before its one message.
_CORE_HEADER_BYTES = 12
# These are field numbers in CRIU's core.proto and creds.proto.
_THREAD_CORE, _CREDENTIALS = 5, 10
_INHERITABLE, _PERMITTED, _EFFECTIVE = 9, 10, 11


@dataclass(frozen=True)
class ImageManifest:
    """This is what a restore must know beyond CRIU's own files."""

    # The command's pid, as the task sees it.
    pid: int
    account: list[int]
    pipes: list[int]
    folders: dict[str, str]
    # The paths of the small files that travel in the image, each with its mode.
    carried: dict[str, int]
    clocks_ns: dict[str, int]
    needs: NodeNeeds

    def write(self, image: Path) -> None:
        (image / "manifest.json").write_text(json.dumps(dataclasses.asdict(self)))

    @staticmethod
    def read(image: Path) -> "ImageManifest":
        fields = json.loads((image / "manifest.json").read_text())
        return ImageManifest(**fields | {"needs": NodeNeeds(**fields["needs"])})


def thread_ids(image: Path) -> set[int]:
    return {int(path.stem.removeprefix("core-")) for path in image.glob("criu/core-*.img")}


def refuse_capabilities(image: Path) -> None:
    """CRIU learns a thread's capabilities from code within the task, so they are not trusted.

    A check after the restore would be too late, since a user can continue their own process.
    """
    for path in image.glob("criu/core-*.img"):
        for thread in _fields(path.read_bytes()[_CORE_HEADER_BYTES:])[_THREAD_CORE]:
            for credentials in map(_fields, _fields(thread)[_CREDENTIALS]):
                sets = (credentials[number] for number in (_INHERITABLE, _PERMITTED, _EFFECTIVE))
                if any(any(word) for words in sets for word in words):
                    raise CannotMove("one of its processes has capabilities")


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """Splits a protobuf message by field number. An integer comes as eight bytes."""
    found = defaultdict(list)
    stream = iter(message)
    while key := _varint(stream):
        number, kind = divmod(key, 8)
        if kind == 0:
            found[number].append(_varint(stream).to_bytes(8))
        else:
            length = _varint(stream) if kind == 2 else {1: 8, 5: 4}[kind]
            found[number].append(bytes(next(stream) for _ in range(length)))
    return found


def _varint(stream: Iterator[int]) -> int:
    value = 0
    for place, byte in enumerate(stream):
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            break
    return value
