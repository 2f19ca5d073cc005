"""A blob's key, which is also its file's name, and the signed notes that give rights to blobs."""

import enum
import hmac
import re
from typing import NamedTuple

_KEY = re.compile(r"(checkpoint|log|part)((?:-[0-9]{1,20}){4})-([0-9a-f]{16})")


class BlobKind(enum.StrEnum):
    CHECKPOINT = "checkpoint"
    LOG = "log"
    # Of a large bundle, whose id stands for the job. Its offset there stands for the attempt.
    PART = "part"


class Key(NamedTuple):
    """It says all that the store must know of a blob, so a listing is the only index on disk."""

    kind: BlobKind
    job: int
    attempt: int
    made_at_ms: int
    # A file of any other size is half written.
    size: int
    # No key, and so no secret, is ever used twice.
    nonce: str

    def __str__(self) -> str:
        return "-".join(map(str, self))


def parse_key(text: str) -> Key | None:
    if not (parts := _KEY.fullmatch(text)):
        return None
    job, attempt, made_at_ms, size = map(int, parts[2].split("-")[1:])
    return Key(BlobKind(parts[1]), job, attempt, made_at_ms, size, parts[3])


def derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(errors="replace"), "sha256")


def sign(secret: bytes, *words: object) -> str:
    text = ":".join(map(str, words))
    return f"{text}:{derive(secret, text).hex()}"


def signed_words(secret: bytes, note: str) -> list[str] | None:
    """None unless `sign` made the note."""
    words = note.split(":")[:-1]
    return words if note.isascii() and hmac.compare_digest(sign(secret, *words), note) else None
