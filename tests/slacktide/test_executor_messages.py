import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slacktide._executor.messages import Kind, pack, unpack

KINDS = st.sampled_from(Kind)
NUMBERS = st.integers(0, 2**64 - 1)


@given(KINDS, NUMBERS, st.none() | st.binary() | st.lists(st.text()))
def test_a_message_reads_back_as_it_was_packed(kind, number, value):
    message = unpack(pack(kind, number, value))
    assert (message.kind, message.number, pickle.loads(message.body)) == (kind, number, value)


@given(st.binary(max_size=12) | st.builds(pack, KINDS, NUMBERS), st.integers(0, 20))
def test_any_bytes_are_a_message_only_if_they_begin_with_a_whole_header(content, length):
    received = content[:length]
    if len(received) >= 9 and received[0] in list(Kind):
        assert unpack(received) == (received[0], int.from_bytes(received[1:9]), received[9:])
    else:
        with pytest.raises(pickle.UnpicklingError, match="not a message"):
            unpack(received)
