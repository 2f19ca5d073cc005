import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._formats.bundles import MAX_BUNDLE_ENTRIES, Bundle, Entry, arrange, check_entries
from slacktide._host.folder import OpenFolder, contents, describe
from slacktide._rpc.specs import entries_from_wire, entries_to_wire
from slacktide.errors import InvalidInput, Refused


def entry(path, size=0):
    return Entry(path, size, sha256="" if path.endswith("/") else "0" * 64)


def arranged(*bundles):
    """Each is a stage, a task and paths."""
    return arrange(
        [
            Bundle(number, stage, task, [entry(path) for path in paths])
            for number, (stage, task, *paths) in enumerate(bundles)
        ]
    )


def test_only_the_names_that_tasks_share_move_to_folders_of_their_own():
    assert arranged(("m", 1, "p1", "log", "e/"), ("m", 2, "p2", "log", "e/")) == [
        ["p1", "m/1/log", "e/"],
        ["p2", "m/2/log", "e/"],
    ]


def test_a_file_moves_aside_for_another_tasks_folder():
    assert arranged(("m", 1, "out"), ("m", 2, "out/a")) == [["m/1/out"], ["out/a"]]


def test_all_files_move_if_one_is_in_the_way_of_the_tasks_folders():
    assert arranged(("m", 1, "m", "log"), ("m", 2, "log")) == [["m/1/m", "m/1/log"], ["m/2/log"]]


def test_a_sent_file_gives_way_to_a_collected_file_but_not_to_a_folder():
    assert arranged(("", 0, "a", "b"), ("m", 1, "a")) == [[None, "b"], ["a"]]
    with pytest.raises(InvalidInput, match="'a' would be both"):
        arranged(("", 0, "a"), ("m", 1, "a/b"))


paths = st.lists(st.sampled_from(["m", "1", "a"]), min_size=1, max_size=3).map("/".join)
trees = st.sets(paths, max_size=4).filter(
    lambda tree: not any(b.startswith(f"{a}/") for a in tree for b in tree)
)


@given(st.lists(trees, max_size=4))
def test_no_collected_file_is_ever_dropped_or_put_in_the_place_of_another(trees):
    places = arranged(*(("m", task, *tree) for task, tree in enumerate(trees)))
    assert [len(each) for each in places] == [len(tree) for tree in trees]
    check_entries([entry(path) for each in places for path in each])


@pytest.mark.parametrize(
    "entries",
    [
        *([entry(path)] for path in ("../a", "/a", "a/../b", "./a", "/", "a" * 256, "a/" * 600)),
        [entry("a"), entry("a")],
        [entry("a"), entry("a/b")],
        [entry("a/", size=1)],
        [entry("a", size=2**40)],
        [entry(str(n)) for n in range(MAX_BUNDLE_ENTRIES + 1)],
        [entry(f"{n:0200}") for n in range(6_000)],
    ],
)
def test_a_receiver_refuses_an_unsafe_or_oversized_list(entries):
    with pytest.raises(InvalidInput):
        entries_from_wire(entries_to_wire(entries))


@pytest.fixture
def folder(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    yield OpenFolder(descriptor)
    os.close(descriptor)


@pytest.fixture
def described(tmp_path):
    (tmp_path / "f").write_bytes(b"right")
    with open(tmp_path / "f", "rb") as file:
        return describe("f", file)


@pytest.mark.parametrize("arrived", [b"wrong", b"ri"])
def test_damaged_contents_replace_nothing(tmp_path, folder, described, arrived):
    with pytest.raises(Refused, match="damaged"):
        folder.write("f", described, io.BytesIO(arrived).read)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"right"]


def test_a_file_that_changes_while_it_is_sent_never_arrives_whole(described):
    with pytest.raises(Refused, match="changed"):
        next(contents(described, io.BytesIO(b"other").read))


def test_a_folder_opens_no_link_and_no_pipe(tmp_path, folder, described):
    (tmp_path / "link").symlink_to("f")
    (tmp_path / "dir").symlink_to(".")
    os.mkfifo(tmp_path / "pipe")
    for path in ("link", "dir/f", "pipe", f"../{tmp_path.name}/f", str(tmp_path / "f")):
        with pytest.raises((OSError, Refused)):
            folder.open(path)
