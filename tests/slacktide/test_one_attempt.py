import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._client import log_reader

PIECES = st.lists(st.text("ab", max_size=6).map(str.encode), max_size=4)


@given(st.lists(PIECES, min_size=1, max_size=4))
def test_what_is_passed_on_is_the_last_attempt_unless_it_is_called_mixed(attempts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_reader, "_BLOCK_BYTES", 3)
        output, passed = log_reader.OneAttempt(), b""
        for pieces in attempts:
            output.start_over()
            passed += b"".join(map(output.take, pieces))
        passed += output.give_up()
    whole = [b"".join(pieces) for pieces in attempts]
    if all(map(whole[-1].startswith, whole)):
        assert not output.mixed
    assert output.mixed or passed == whole[-1]
