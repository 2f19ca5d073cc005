import shlex

import pytest

from slacktide._rpc.invite import Invite, decode, encode
from slacktide.errors import InvalidInput

INVITE = Invite("[::1]:7450,head:7451", bytes(range(32)), "s3cret-_")
TEXT = encode(INVITE)


def test_an_invite_needs_no_quotes_in_a_shell():
    assert shlex.quote(TEXT) == TEXT


def test_an_invite_survives_being_wrapped_and_quoted():
    assert decode(f' "{TEXT[:50]}\r\n  {TEXT[50:]}"\n') == INVITE


def test_every_truncation_and_typo_is_noticed():
    start = len("slacktide1_")
    for place in range(start, len(TEXT) - 1):
        typo = "A" if TEXT[place] != "A" else "B"
        for damaged in (TEXT[:place], TEXT[:place] + typo + TEXT[place + 1 :]):
            with pytest.raises(InvalidInput, match="cut short or mistyped"):
                decode(damaged)


def test_other_text_is_not_taken_for_an_invite():
    with pytest.raises(InvalidInput, match="not an invite"):
        decode("head:7450")
