"""Which errors of a real HTTP server are tried again, and after what pauses."""

import http.server
import threading

import pytest

from slacktide_nodeagent.inputs import fetcher
from slacktide_nodeagent.inputs.retries import with_retries

DATE = "Fri, 01 May 2020 12:00:00 GMT"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, retry_after = self.server.answers.pop(0) if self.server.answers else (200, None)
        if status == "hang up":
            return
        self.send_response_only(200 if status == "cut" else status)
        for name, value in {"Date": DATE, "Content-Length": 5, "Retry-After": retry_after}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"wh" if status == "cut" else b"whole")


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Downloads from a server that first gives these answers. Returns the outcome and pauses."""
    pauses = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": pauses.append}))
    monkeypatch.setattr(fetcher.resource, "setrlimit", lambda *_: None)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def fetch(*answers):
            server.answers, into = list(answers), tmp_path / "copy"
            url = f"http://127.0.0.1:{server.server_port}/x"
            try:
                with_retries(lambda: fetcher._download(url, str(into), 100), 60)
            except Exception as error:
                return fetcher._cause(error), pauses
            return into.read_text(), pauses

        yield fetch
        server.shutdown()


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504, "cut", "hang up"])
def test_a_passing_error_is_tried_again(fetch, status):
    outcome, pauses = fetch(*[(status, None)] * 3)
    assert outcome == "whole"
    assert pauses == sorted(pauses) != []


@pytest.mark.parametrize(("status", "cause"), [(403, "403"), (404, "not found"), (501, "501")])
def test_a_lasting_error_is_not(fetch, status, cause):
    outcome, pauses = fetch((status, "1"))
    assert (cause in outcome, pauses) == (True, [])


@pytest.mark.parametrize("retry_after", ["7", "Fri, 01 May 2020 12:00:07 GMT"])
def test_the_pause_is_as_long_as_the_server_asks(fetch, retry_after):
    assert fetch((503, retry_after)) == ("whole", [7])


@pytest.mark.parametrize("retry_after", ["soon", "-5", "1 Jan 99999 00:00:00 GMT"])
def test_a_pause_that_makes_no_sense_is_ignored(fetch, retry_after):
    outcome, [pause] = fetch((503, retry_after))
    assert (outcome, 0 < pause < 1) == ("whole", True)


@pytest.mark.parametrize("retry_after", [None, "1", "20", "3600", "9" * 400])
def test_a_server_that_stays_down_is_given_up_within_the_timeout(fetch, retry_after):
    outcome, pauses = fetch(*[(503, retry_after)] * 100)
    assert outcome.startswith("the server answered 503")
    assert sum(pauses) <= 45


def test_a_download_that_is_always_cut_says_so(fetch):
    assert fetch(*[("cut", None)] * 100)[0] == "the download was cut short"
