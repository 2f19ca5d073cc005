import signal

import pytest
from playwright.sync_api import expect

from tests.harness import eventually
from tests.postgres import Heads
from tests.web.client import Visitor
from tests.web.pages import region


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


def test_a_page_over_https_tells_of_a_failover_and_goes_on_at_the_new_leader(browser, cluster, url):
    def link():
        return cluster.cli("dashboard", "--address", "localhost").stdout.strip()

    heads = Heads(cluster, url, 'http_listen = "0.0.0.0:0"', a="127.0.0.1", b="127.0.0.1")
    heads.start_all()
    cluster.start_agent("n1", 2)
    cluster.submit(["sleep", "600"], name="survivor", cores=2)
    # As a person does who has compared the fingerprint.
    with browser.new_context(ignore_https_errors=True) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        assert page.goto(link()).security_details()["protocol"].startswith("TLS")
        expect(page.get_by_role("img", name="In use: up to 2").first).to_be_visible()
        page.get_by_role("link", name="survivor").click()
        expect(region(page, "Tasks")).to_contain_text("running")

        heads.processes["a"].kill()
        expect(page.get_by_role("status")).to_contain_text("If a standby has taken over")
        expect(page.get_by_role("heading", level=1)).to_contain_text("survivor")
        eventually(lambda: "event=dashboard" in cluster.log("b"))
        page.goto(link())
        expect(region(page, "Latest jobs").get_by_role("row", name="survivor")).to_contain_text(
            "running"
        )
    assert not faults
    assert "Traceback" not in cluster.log("b")
