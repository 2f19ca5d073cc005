"""Sealing, and folders that go into a blob and come back."""

import io
import os
import pwd
import random
import shutil
import socket
import stat
import tempfile
from pathlib import Path

import pytest

from slacktide._formats.blobs import (
    FRAME_BYTES,
    BlobLost,
    Sealer,
    StoreFailed,
    Unsealer,
    sealed_size,
)
from slacktide_nodeagent.accounts import Account
from slacktide_nodeagent.store.folders import Folder, Packer, unpack

SECRET = bytes(range(32))


def sealed(data, secret=SECRET):
    sealer = Sealer(secret, (blob := io.BytesIO()).write)
    sealer.copy(io.BytesIO(data).readinto, len(data))
    sealer.finish()
    return blob.getvalue()


def opened(blob, size=None):
    return Unsealer(SECRET, io.BytesIO(blob).readinto, size or len(blob))


def packed(folders, between=lambda: None):
    packer, blob = Packer(folders), io.BytesIO()
    between()
    packer.pack(sealer := Sealer(SECRET, blob.write))
    sealer.finish()
    assert blob.tell() == packer.size
    return blob.getvalue()


@pytest.fixture
def account():
    entry = pwd.getpwnam("nobody")
    return Account(entry.pw_uid, entry.pw_gid, [entry.pw_gid]) if os.geteuid() == 0 else None


@pytest.fixture
def new_folder(account):
    """Other accounts cannot reach pytest's own folders."""
    parent = Path(tempfile.mkdtemp())
    parent.chmod(0o711)

    def make(name):
        (path := parent / name).mkdir(0o700)
        give(path, account)
        return path

    yield make
    for path in parent.rglob("*"):
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o700)
    shutil.rmtree(parent)


def give(folder, account):
    for path in [folder, *folder.rglob("*")] if account else ():
        os.chown(path, account.uid, account.gid, follow_symlinks=False)


def description(folder):
    def describe(path):
        found = path.lstat()
        facts = found.st_mode, found.st_uid, found.st_mtime_ns
        if stat.S_ISREG(found.st_mode):
            return *facts, found.st_nlink, path.read_bytes()
        return *facts, path.is_symlink() and os.readlink(path)

    return {path.relative_to(folder): describe(path) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("size", [1, FRAME_BYTES - 1, FRAME_BYTES, 2 * FRAME_BYTES + 1])
def test_a_sealed_blob_has_the_size_foretold_and_opens_from_anywhere(size):
    rng = random.Random(size)
    blob = sealed(data := rng.randbytes(size))
    assert len(blob) == sealed_size(size)
    reader = Unsealer(SECRET, (file := io.BytesIO(blob)).readinto, len(blob))
    for start in [0, size - 1, *(rng.randrange(size) for _ in range(20))]:
        reader.skip_to(start, file.seek)
        length = rng.randint(0, size - start)
        assert reader.read(length) == data[start : start + length]


def test_a_blob_shows_nothing_of_its_contents():
    assert b"password" not in sealed(b"password" * 1000)


def test_no_byte_of_a_changed_moved_or_foreign_frame_is_given_out():
    data, frame = bytes(3 * FRAME_BYTES), sealed_size(FRAME_BYTES)
    good = sealed(data)
    first, second, third = (good[at : at + frame] for at in range(0, len(good), frame))
    foreign = sealed(data, bytes(32))[frame:]
    flipped = bytes([second[0] ^ 1]) + second[1:]
    for rest in (flipped + third, third + second, foreign, second[:-1], b""):
        reader = opened(first + rest, len(good))
        assert reader.read(FRAME_BYTES) == bytes(FRAME_BYTES)
        with pytest.raises(BlobLost):
            reader.read(1)


def test_an_accounts_folder_comes_back_exactly(account, new_folder):
    old, new = new_folder("old \\n"), new_folder("new \\t")
    (old / "closed/empty").mkdir(parents=True)
    (old / "closed/data").write_bytes(random.Random(1).randbytes(700_000))
    (old / "same").hardlink_to(old / "closed/data")
    (old / "link").symlink_to("/etc/passwd")
    (old / "nowhere").symlink_to("../missing")
    for name in ("empty", "-dash", "é\nx", os.fsdecode(b"\xff\xfe"), "n" * 250):
        (old / name).touch()
    os.mkfifo(old / "fifo", 0o640)
    with open(old / "sparse", "wb") as file:
        file.seek(2**24)
        file.write(b"middle")
        file.truncate(2**25)
    give(old, account)
    (old / "empty").chmod(0o2751)
    (old / "closed").chmod(0o500)
    os.utime(old / "same", ns=(0, 4_000_000_000_123_456_789))
    blob = packed({"scratch": Folder(str(old), account)})
    unpack(opened(blob), {"scratch": Folder(str(new), account)})
    assert description(new) == description(old)
    assert len(blob) < 2**20
    assert (new / "sparse").stat().st_blocks < 1000


def test_a_socket_is_left_out(account, new_folder):
    old, new = new_folder("old"), new_folder("new")
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(old / "socket"))
        blob = packed({"tmp": Folder(str(old), account)})
    unpack(opened(blob), {"tmp": Folder(str(new), account)})
    assert not list(new.iterdir())


def test_a_file_that_the_account_cannot_read_is_named_and_not_saved(account, new_folder):
    old = new_folder("old")
    (old / "secret").write_text("of somebody else")
    (old / "secret").chmod(0)
    with pytest.raises(StoreFailed, match=r"secret.*Permission denied"):
        packed({"scratch": Folder(str(old), account)})


def test_a_folder_is_filled_with_the_accounts_rights_only(account, new_folder):
    old, new = new_folder("old"), new_folder("new")
    (old / "file").write_bytes(bytes(3_000_000))
    new.chmod(0o500)
    if account:
        os.chown(new, 0, 0)
    blob = packed({"scratch": Folder(str(old), account)})
    with pytest.raises(StoreFailed, match="Permission denied"):
        unpack(opened(blob), {"scratch": Folder(str(new), account)})


def test_an_image_comes_back_with_its_modes_and_unwanted_folders_are_passed_over(tmp_path):
    old, new, other, lacking = (tmp_path / name for name in ("old", "new", "other", "lacking"))
    for folder in (old / "criu", new, other, lacking):
        folder.mkdir(parents=True)
    (old / "criu/pages.img").write_bytes(random.Random(2).randbytes(600_000))
    (old / "criu/pages.img").chmod(0o604)
    (old / "nothing").touch()
    old.chmod(0o700)
    blob = packed({"other": Folder(str(other)), "image": Folder(str(old), is_image=True)})
    unpack(opened(blob), {"image": Folder(str(new), is_image=True), "x": Folder(str(lacking))})

    def without_times(folder):
        return {path: (mode, rest) for path, (mode, _, _, *rest) in description(folder).items()}

    assert without_times(new) == without_times(old)
    assert not list(lacking.iterdir())


def test_an_image_is_never_read_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to("/etc/passwd")
    with pytest.raises(StoreFailed, match="not a regular file"):
        packed({"image": Folder(str(tmp_path), is_image=True)})


@pytest.mark.parametrize("is_image", [False, True])
@pytest.mark.parametrize("size", [0, 900_000])
def test_a_folder_that_changes_meanwhile_is_not_saved(tmp_path, is_image, size):
    (file := tmp_path / "state").write_bytes(b"x" * 300_000)
    with pytest.raises(StoreFailed, match="changed while"):
        packed({"a": Folder(str(tmp_path), None, is_image)}, lambda: file.write_bytes(b"y" * size))
