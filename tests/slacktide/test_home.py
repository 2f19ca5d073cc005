import pytest

from slacktide._host.home import write_private


def test_a_private_file_is_replaced_whole_or_not_at_all_and_leaves_no_draft(tmp_path):
    path = tmp_path / "secret"
    path.touch(0o644)
    write_private(path, b"new")
    with pytest.raises(TypeError):
        write_private(path, "not bytes")
    assert (path.read_bytes(), path.stat().st_mode & 0o077) == (b"new", 0)
    assert list(tmp_path.iterdir()) == [path]
