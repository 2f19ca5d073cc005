from types import SimpleNamespace

from nodeagent.containers import runner


def test_a_failed_exec_is_recognised_when_its_message_comes_in_pieces(capsysbinary):
    pieces = [b"[FATAL tini (7)] ", b"exec nope failed: No such file or directory", b"\n"]
    first_error = runner._copy((None, piece) for piece in pieces)

    plan = SimpleNamespace(command=["nope"], image="lab")
    verdict = runner._verdict(plan, None, 127, first_error)

    assert verdict.detail == "cannot run nope in lab: No such file or directory"
    assert capsysbinary.readouterr().err == b"".join(pieces)
