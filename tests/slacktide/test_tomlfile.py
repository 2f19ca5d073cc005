import re

import msgspec
import pytest

from slacktide._formats.toml import MAX_FILE_BYTES, Cores, Duration, Size, convert, read_toml
from slacktide.errors import InvalidInput
from slacktide.spec import OnShrink


class Pool(msgspec.Struct):
    cores: Cores
    memory: Size | None = None


class Settings(msgspec.Struct):
    node_lease: Duration | None = None
    on_shrink: OnShrink = OnShrink.SUSPEND
    count: int = 0
    pool: dict[str, Pool] = {}


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "settings.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return convert(read_toml(path), Settings, path)

    return load


def test_a_file_is_read_as_people_save_and_type_it(load):
    typed = '\ufeffNode-Lease = "5m"\r\non_shrink = "Restart"\r\n[pool.A]\r\ncores = 0.5\r\n'
    assert load(typed) == Settings(300, OnShrink.RESTART, pool={"A": Pool(500)})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("node_leese = 1", "unknown key 'node_leese'; did you mean 'node_lease'?"),
        ("count = 1\nCOUNT = 2", "count is set twice"),
        ("count = []", "count: expected a whole number"),
        ("on_shrink = 'kill'", "must be one of suspend, restart"),
        ("[pool.a]", "pool.a.cores is missing"),
        ("[pool.a]\ncores = 1\nmemory = 4", "pool.a.memory: the size '4' has no unit"),
        ("\ncount = ", "not valid TOML"),
        ("count = 1".encode("utf-16"), "not UTF-8"),
        ("count = " + "[" * 5000, "nested too deeply"),
        ("count = " + "1" * 5000, "not valid TOML"),
        ("node_lease = 0x" + "f" * 5000, "more than 64 bits"),
        (f"node_lease = '{'x' * 5000}'", f"'{'x' * 60}...' is not a duration"),
        ("#" * (MAX_FILE_BYTES + 1), "limit of 16 MiB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused_by_name_with_its_cause(load, content, cause):
    with pytest.raises(InvalidInput, match=rf"settings\.toml.*{re.escape(cause)}"):
        load(content)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*No such file"):
        read_toml(tmp_path / "absent.toml")


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("a = 1\rb = 2\r", "line endings"),
        ("```toml\na = 1\n```\n", "backticks"),
        ("a =\u00a01\n", "no-break space"),
        ("a = 1\r\nb = \u201cx\u201d\r\n", "curly quotes"),
        ('a = "grep \\d"\n', "single quotes"),
        ("a = True\n", "small letters"),
        ("memory = 2G\n", "needs quotes"),
    ],
)
def test_a_common_slip_of_syntax_is_named(tmp_path, text, cure):
    (path := tmp_path / "job.toml").write_bytes(text.encode())
    with pytest.raises(InvalidInput, match=f"not valid TOML: .*line.*{cure}"):
        read_toml(path)
