import signal

import pytest

from tests.harness import eventually
from tests.postgres import Heads
from tests.web.client import Visitor


def test_the_dashboard_is_on_whichever_server_leads(cluster, url):
    heads = Heads(cluster, url, "", a="127.0.0.1", b="127.0.0.1")
    heads.start_all()
    first = Visitor(cluster.cli("dashboard").stdout).sign_in()

    heads.processes["a"].send_signal(signal.SIGSTOP)
    eventually(lambda: "serving" in cluster.log("b"))
    before = cluster.log("a").count("standing by")
    heads.processes["a"].send_signal(signal.SIGCONT)
    eventually(lambda: cluster.log("a").count("standing by") > before)
    second = Visitor(cluster.cli("dashboard").stdout).sign_in()
    assert second.view("overview").status == 200
    with pytest.raises(ConnectionError):
        first.view("overview")

    heads.processes["b"].terminate()
    heads.processes["b"].wait()
    third = Visitor(cluster.cli("dashboard").stdout).sign_in()
    assert (third.url.netloc, third.view("overview").status) == (first.url.netloc, 200)
    assert first.view("overview").status == 401
    assert "Traceback" not in cluster.log("a") + cluster.log("b")
