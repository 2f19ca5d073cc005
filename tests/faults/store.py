"""The real `Inventory`, in a shell that mirrors `store/bulk.py` and `services/store.py`."""

import itertools
from dataclasses import dataclass

from slacktide._formats.blobs import BlobLost, StoreFailed
from slacktide._formats.bundles import NoStorage
from slacktide_rm.store.bulk import recorded_key, unused_checkpoints
from slacktide_rm.store.inventory import Inventory, StoredBlob
from slacktide_rm.store.keys import BlobKind, Key, parse_key

BLOB_BYTES = 2**20
_QUOTA_BYTES = 200 * BLOB_BYTES


@dataclass(eq=False)
class File:
    # None while it is half written.
    content: object = None
    damaged: bool = False


class Store:
    def __init__(self, world, laws, server):
        # These outlive the server. The laws look at them too.
        self.files = laws.stored
        self.full_until = 0.0
        self._world, self._laws, self._server = world, laws, server
        self._nonces = itertools.count()
        self._inventory, self._sweeping = Inventory(), False

    def open(self):
        """A server has started."""
        self._inventory, self._sweeping = Inventory(), False
        for key, file in self.files.items():
            self._inventory.add(
                StoredBlob(parse_key(key), "ann", is_whole=file.content is not None)
            )
        self._sweep_soon()

    def damage(self):
        if self.files:
            self.files[self._world.pick(*self.files)].damaged = True

    def begin_put(self, node, attempt):
        job = self._held(node, attempt).task.job
        full = self._world.now < self.full_until
        try:
            self._inventory.check_checkpoint_fits("ann", BLOB_BYTES, 0 if full else _QUOTA_BYTES)
        except NoStorage as error:
            self._laws.seen["saves with no room"] += 1
            raise StoreFailed(str(error)) from None
        key = Key(BlobKind.CHECKPOINT, job, attempt, 0, BLOB_BYTES, f"{next(self._nonces):016x}")
        self._inventory.add(StoredBlob(key, "ann"))
        self.files[str(key)] = File()
        self._sweep_soon()
        return str(key)

    def end_put(self, key, content):
        if not (blob := self._inventory.find(parse_key(key))):
            raise StoreFailed("the server no longer wants it")
        self.files[key].content = content
        self._inventory.finish(blob)

    def get(self, node, attempt, key):
        if key != recorded_key(self._held(node, attempt).task):
            raise StoreFailed(f"that is not the checkpoint of attempt {attempt}")
        if key not in self.files or self.files[key].damaged:
            self._laws.seen["damaged checkpoints"] += 1
            raise BlobLost("it is damaged")
        return self.files[key].content

    def _held(self, node, attempt):
        live = self._server.core.attempts.by_id.get(attempt)
        if not live or live.attempt.node != node:
            raise StoreFailed(f"{node} does not hold attempt {attempt}")
        return live

    def _sweep_soon(self):
        if self.files and not self._sweeping:
            self._sweeping = True
            self._server.life.after(self._world.up_to(1), self._sweep)

    def _sweep(self):
        if unused := self._unused():
            self._server.when_durable(lambda: self._delete(unused))
        else:
            self._delete(unused)

    def _delete(self, unused):
        for blob in (blob for blob in self._unused() if blob in unused):
            self._world.note("store", "deletes", blob.key)
            self._inventory.drop(blob)
            self._inventory.deleted(blob)
            del self.files[str(blob.key)]
        self._laws.check_store()
        self._sweeping = False
        self._sweep_soon()

    def _unused(self):
        unused = unused_checkpoints(self._inventory, self._server.core)
        return sorted(unused, key=lambda blob: blob.key)
