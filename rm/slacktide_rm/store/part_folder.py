"""The folder of the store that holds large bundles, each as a series of sealed parts."""

import contextlib
import io
from pathlib import Path

from slacktide._formats.blobs import FRAME_BYTES, BlobLost, Sealer, Unsealer, unsealed_size
from slacktide._host.blob_folder import BlobFolder
from slacktide_rm.store.keys import Key, derive


def cluster_folder(checkpoint_store: str | None, state: Path, incarnation: str) -> str:
    """Clusters may share a store. A restored journal keeps this part of its incarnation."""
    base = checkpoint_store or str((state / "store").resolve())
    return f"{base.rstrip('/')}/slacktide-{incarnation.partition('.')[0]}"


def parts_location(checkpoint_store: str | None, state: Path, incarnation: str) -> str:
    """Each incarnation has its own, so a server on a restored copy deletes none of another's."""
    folder = cluster_folder(checkpoint_store, state, incarnation)
    return f"{folder}-files-{incarnation.partition('.')[2]}"


def parts_secret(authority: bytes) -> bytes:
    return derive(authority, "parts")


def unsealed(secret: bytes, key: Key, sealed: bytes) -> bytes:
    """`secret` is that of all the parts."""
    blob = Unsealer(derive(secret, str(key)), io.BytesIO(sealed).readinto, key.size)
    return blob.read(unsealed_size(key.size))


class PartFolder(BlobFolder):
    def __init__(self, location: str, secret: bytes) -> None:
        super().__init__(location)
        self.secret = secret

    def secret_of(self, key: Key) -> bytes:
        return derive(self.secret, str(key))

    def has(self, key: Key) -> bool:
        with self._errors(), contextlib.suppress(BlobLost):
            return self._size(str(key)) == key.size
        return False

    def put(self, key: Key, data: bytes) -> None:
        self.create(str(key), sync=True)
        with self.writing(str(key), sync=True) as file:
            sealer = Sealer(self.secret_of(key), file.write)
            sealer.write(data)
            sealer.finish()

    def read(self, key: Key, skip: int, most: int) -> bytes:
        with self.reading(str(key), key.size, most + FRAME_BYTES) as file:
            blob = Unsealer(self.secret_of(key), file.readinto, key.size)
            blob.skip_to(skip, file.seek)
            return blob.read(min(most, unsealed_size(key.size) - skip))

    def sealed(self, key: Key) -> bytes:
        with self.reading(str(key), key.size) as file:
            return file.read()

    def put_sealed(self, key: Key, sealed: bytes) -> None:
        self.delete(str(key))
        self.create(str(key), sync=True)
        with self.writing(str(key), sync=True) as file:
            file.write(sealed)
