"""A blob is a stream of bytes that is sealed: encrypted and authenticated, frame by frame.

Each blob has a secret of its own, and a frame's number is its nonce. So a frame opens only in its
own place in its own blob, and can be checked before any of it is used. The reader knows the blob's
size from the server, so it cannot be cut short unseen either.
"""

import io
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from slacktide.errors import SlacktideError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Small enough to stay in the processor's cache between being read and being written.
FRAME_BYTES = 2**18
_TAG_BYTES = 16
_SEALED_FRAME_BYTES = FRAME_BYTES + _TAG_BYTES
_NONCE_BYTES = 12
_LENGTH_BYTES = 4

ReadInto = Callable[[memoryview], int | None]


class StoreFailed(SlacktideError):
    """A blob could not be written or read. One that was in the store still is."""


class BlobLost(StoreFailed):
    """The blob is damaged or gone, so no other try can read it."""


def sealed_size(size: int) -> int:
    return size + _TAG_BYTES * -(-size // FRAME_BYTES)


def unsealed_size(size: int) -> int:
    return size - _TAG_BYTES * -(-size // _SEALED_FRAME_BYTES)


def header(listing: object) -> bytes:
    """A blob begins with a listing of what follows."""
    text = json.dumps(listing).encode()
    return len(text).to_bytes(_LENGTH_BYTES) + text


def cipher_class() -> "type[AESGCM]":
    """It is loaded late, since it takes 6 MiB that an agent may never need."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM


class Sealer:
    def __init__(self, secret: bytes, write: Callable[[bytes], object]) -> None:
        self._cipher, self._write = cipher_class()(secret), write
        self._frame = memoryview(bytearray(FRAME_BYTES))
        self._filled = self._number = 0

    def copy(self, read_into: ReadInto, limit: int) -> int:
        """Returns how many bytes there were."""
        left = limit
        while left and (size := read_into(self._frame[self._filled : self._filled + left])):
            left -= size
            self._filled += size
            if self._filled == FRAME_BYTES:
                self.finish()
        return limit - left

    def write(self, data: bytes) -> None:
        self.copy(io.BytesIO(data).readinto, len(data))

    def finish(self) -> None:
        if self._filled:
            nonce = self._number.to_bytes(_NONCE_BYTES)
            self._write(self._cipher.encrypt(nonce, self._frame[: self._filled], None))
            self._filled, self._number = 0, self._number + 1


class Unsealer:
    """Gives only bytes that have been checked. `size` is that of the sealed blob."""

    def __init__(self, secret: bytes, read_into: ReadInto, size: int) -> None:
        self._cipher, self._read_into, self._size = cipher_class()(secret), read_into, size
        self._sealed = memoryview(bytearray(min(size, _SEALED_FRAME_BYTES)))
        self._unread = memoryview(b"")
        self._number = 0
        self.position = 0

    def listing(self) -> Any:
        return json.loads(self.read(int.from_bytes(self.read(_LENGTH_BYTES))))

    def read(self, size: int) -> bytes:
        return b"".join(self.pieces(size))

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            unread = self._unread or self._next_frame()
            piece, self._unread = unread[:size], unread[size:]
            size -= len(piece)
            self.position += len(piece)
            yield piece

    def checked_frames(self) -> Iterator[memoryview]:
        """The frames, still sealed. Each is valid until the next."""
        for start in range(0, self._size, _SEALED_FRAME_BYTES):
            self._next_frame()
            yield self._sealed[: self._size - start]

    def skip_to(self, position: int, seek: Callable[[int], object]) -> None:
        number = position // FRAME_BYTES
        if number >= self._number or position < self.position:
            seek(number * _SEALED_FRAME_BYTES)
            self._number, self._unread = number, memoryview(b"")
            self.position = number * FRAME_BYTES
        self.read(position - self.position)

    def _next_frame(self) -> memoryview:
        from cryptography.exceptions import InvalidTag

        frame = rest = self._sealed[: max(self._size - self._number * _SEALED_FRAME_BYTES, 0)]
        while rest:
            if not (size := self._read_into(rest)):
                raise BlobLost("it has been cut short in the store")
            rest = rest[size:]
        try:
            data = self._cipher.decrypt(self._number.to_bytes(_NONCE_BYTES), frame, None)
        except InvalidTag:
            raise BlobLost("it has been damaged in the store") from None
        self._number += 1
        return memoryview(data)
