import contextlib
import io
import pickle
import threading

from hypothesis import given
from hypothesis import strategies as st

from slacktide._executor import messages
from slacktide._executor.messages import Kind, count_whole, load_call, pack, pack_batch, unpack

MESSAGES = st.tuples(
    st.sampled_from(Kind), st.integers(0, 2**64 - 1), st.none() | st.binary() | st.lists(st.text())
)


def loaded(content):
    found = {}
    for message in unpack(content):
        if message.kind is Kind.FUNCTION:
            function = message
        else:
            found[message.number] = load_call(io.BytesIO(content), function, message)
    return found


@given(st.lists(MESSAGES))
def test_messages_read_back_as_they_were_packed(sent):
    received = unpack(b"".join(pack(*message) for message in sent))
    assert [(each.kind, each.number, pickle.loads(each.body)) for each in received] == sent


@given(st.lists(MESSAGES), MESSAGES, st.integers(0, 24))
def test_a_message_that_has_arrived_in_part_is_not_counted(whole, last, length):
    content = b"".join(pack(*message) for message in whole)
    assert count_whole(bytearray(content + pack(*last)[:length])) == (len(whole), len(content))


@given(st.binary(max_size=60))
def test_any_bytes_are_messages_or_are_refused_as_such(content):
    with contextlib.suppress(pickle.UnpicklingError):
        assert all(message.kind in Kind for message in unpack(content))


def test_each_call_of_a_batch_gets_its_own_copy_of_what_function_and_arguments_share(monkeypatch):
    monkeypatch.setattr(messages, "OVERDUE_SECONDS", 600)
    shared = []

    def add(to, text):
        to.append(text)
        return shared

    works = {
        n: (add, (shared, text), {}) for n, text in enumerate(["a", threading.Lock(), "c", "d"])
    }
    content, errors, left_out = pack_batch(works)
    results = {n: function(*arguments) for n, (function, arguments, _) in loaded(content).items()}
    assert (results, list(errors), left_out) == ({0: ["a"], 2: ["c"], 3: ["d"]}, [1], None)


def test_a_batch_ends_after_large_arguments():
    content, _, left_out = pack_batch({n: (len, (bytes(2**21),), {}) for n in (1, 2, 3)})
    assert (list(loaded(content)), left_out) == ([1], 2)
