"""The page, in Chromium, on a live cluster."""

import re

import pytest
from playwright.sync_api import expect

from slacktide.errors import InvalidInput
from tests.harness import LiveCluster, eventually
from tests.web.client import new_link
from tests.web.pages import go_to, open_view, region

MARKUP = "<img src=x onerror=alert(1)></td><b>bold</b>"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("web"))
    try:
        cluster.start().start_agent("n1", 4, "--label", f"room={MARKUP}")
        yield cluster
    finally:
        cluster.close()


def test_a_shrink_shows_the_suspended_task_and_its_reason_with_no_reload(page, live):
    job = live.submit(["sh", "-c", "until [ -e go ]; do sleep 0.2; done"], name="wave", cores=4)
    loads = []
    page.on("load", loads.append)
    page.goto(live.cli("dashboard").stdout.strip())
    expect(region(page, "Nodes")).to_contain_text("4 of 4 cores")
    expect(region(page, "Suspended tasks")).to_contain_text("No task is suspended")
    eventually(lambda: next(job.tasks()).run_seconds > 1)

    live.set_cores("n1", 1)
    row = region(page, "Suspended tasks").get_by_role("row", name="wave")
    expect(row).to_contain_text("n1 shrank to 1 core")
    expect(region(page, "Latest shrinks")).to_contain_text("4 → 1")
    expect(
        region(page, "Nodes").get_by_role("img", name="from 1 to 4, with 1 fall")
    ).to_be_visible()
    row.get_by_role("link", name="n1").click()
    expect(region(page, "Tasks on this node")).to_contain_text("suspended")
    region(page, "Tasks on this node").get_by_role("link", name="wave").click()
    expect(region(page, "Why")).to_contain_text("resumes when n1 has 4 cores free")

    live.set_cores("n1", 4)
    timeline = re.compile("running for .* suspended for .* running for ")
    expect(region(page, "Tasks").get_by_role("img", name=timeline)).to_be_visible()
    (live.folder / "go").touch()
    assert job.wait().saved_core_seconds > 0
    page.get_by_role("link", name="Overview").click()
    saved = page.locator(".figure", has_text="Saved by suspension, last day")
    expect(saved).to_contain_text("1 suspension")
    expect(saved.locator("strong")).not_to_have_text("0")
    assert len(loads) == 1


def test_a_page_without_a_token_shows_nothing_and_a_link_works_once(page, live):
    link = new_link(live)
    page.goto(link.partition("#")[0] + "#/node?name=n1")
    expect(page.get_by_role("heading", level=1)).to_have_text("Signed out")
    assert "n1" not in page.content()

    page.goto(link)
    expect(page.get_by_role("heading", level=1)).to_have_text("n1")
    assert "code" not in page.url
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Signed out")
    page.goto(link)
    expect(page.get_by_role("main")).to_contain_text("This link has been used")
    assert "n1" not in page.content()
    assert link.partition("=")[2] not in live.log("server")


def test_names_labels_and_logs_stay_text(page, live):
    script = r'printf "%s\n\033[31mred\033[0m \033]0;title\007 \342\200\256end" "$0"; echo "$0" >&2'
    job = live.submit(["sh", "-c", script, MARKUP, "\x1b[2J"], name=MARKUP)
    open_view(page, live, "jobs")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"#{job.id} {MARKUP}")
    expect(region(page, "Stages")).to_contain_text(f"'{MARKUP}' '␛[2J'")
    region(page, "Tasks").get_by_role("table").get_by_role("link").first.click()
    expect(region(page, "Standard output")).to_have_text(f"{MARKUP}\nred ␛]0;title␇ \ufffdend")
    expect(region(page, "Standard error")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0
    page.get_by_role("link", name="n1").first.click()
    expect(region(page, "About")).to_contain_text(f"room={MARKUP}")
    page.evaluate("name => { location.hash = `#/node?name=${encodeURIComponent(name)}` }", MARKUP)
    expect(page.get_by_role("main")).to_contain_text(f"no node '{MARKUP}'")
    assert page.locator("main img").count() == 0


def test_no_name_or_label_can_hold_an_escape_code_nor_a_node_name_markup(live):
    with pytest.raises(InvalidInput):
        live.submit(["true"], name="\x1b[2J")
    for flags in (["--name", MARKUP], ["--name", "n\x1b[2J"], ["--label", "room=\x1b[2J"]):
        live.cli("agent", *flags, "--work-dir", live.folder / "refused", status=2)


def test_a_viewer_is_shown_no_log_and_a_revoke_clears_the_page(page, live):
    job = live.submit(["sh", "-c", "echo private words; exit 3"])
    job.wait()
    [task] = job.tasks()
    live.login("guest", "--role", "viewer").close()
    open_view(page, live, f"task?job={job.id}&stage={task.stage}&index={task.index}", "guest")
    expect(region(page, "Log")).to_contain_text("admins can read this job's logs")
    assert "private words" not in page.content()
    assert region(page, "Why").inner_text().count("exit code") == 1
    live.cli("revoke", "guest")
    expect(page.get_by_role("heading", level=1)).to_have_text("Signed out")
    assert "n1" not in page.content()


def test_the_keyboard_reaches_a_log_and_updates_keep_focus_scroll_and_selection(page, live):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {target}")

    script = "seq 200; until [ -e more ]; do sleep 0.2; done; echo later"
    live.submit(["sh", "-c", script], name="typed")
    open_view(page, live)
    tab_to(page.get_by_role("link", name="Jobs", exact=True))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Jobs", exact=True)).to_be_focused()
    tab_to(job := page.get_by_role("link", name="typed"))
    page.evaluate("getSelection().selectAllChildren(document.activeElement)")
    live.submit(["true"], name="newer")
    expect(page.get_by_role("link", name="newer")).to_be_visible()
    expect(job).to_be_focused()
    assert "typed" in page.evaluate("String(getSelection())")
    page.keyboard.press("Enter")
    tab_to(region(page, "Tasks").get_by_role("table").get_by_role("link").first)
    page.keyboard.press("Enter")

    expect(log := region(page, "Standard output")).to_contain_text("200")
    tab_to(log)
    log.evaluate("element => { element.scrollTop = 50 }")
    (live.folder / "more").touch()
    expect(log).to_contain_text("later")
    expect(log).to_be_focused()
    assert log.evaluate("element => element.scrollTop") == 50


def test_each_view_fits_a_phone_and_follows_the_theme(page, live):
    job = live.submit(["true"], name="long-" * 18)
    page.set_viewport_size({"width": 360, "height": 700})
    open_view(page, live)
    for view in ("nodes", "node?name=n1", "queues", "jobs", f"job?job={job.id}", "overview"):
        go_to(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
    body, light, dark = page.locator("body"), "rgb(244, 246, 248)", "rgb(13, 19, 24)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    expect(body).to_have_css("background-color", light)


def test_an_empty_cluster_and_an_absent_server_say_so(page, cluster):
    open_view(page, cluster.start())
    expect(region(page, "Nodes")).to_contain_text("has no nodes")
    expect(region(page, "Latest jobs")).to_contain_text("No job yet")
    cluster.server.terminate()
    assert cluster.server.wait() == 0
    expect(page.get_by_role("status")).to_contain_text("The server is not answering")
    assert "Traceback" not in cluster.log("server")
    cluster.start_server()
    expect(page.get_by_role("main")).to_contain_text("the server has restarted")


def test_a_search_keeps_what_is_typed_and_a_long_job_turns_its_pages(page, live):
    job = live.submit(["true"], array="1-120", require={"room": "none"})
    open_view(page, live, "nodes")
    (search := page.get_by_role("searchbox")).press_sequentially("rooms")
    expect(page.get_by_role("main")).to_contain_text("No node matches")
    page.keyboard.press("Backspace")
    expect(page.get_by_role("link", name="n1")).to_be_visible()
    expect(search).to_have_value("room")
    expect(search).to_be_focused()

    page.evaluate("job => { location.hash = `#/job?job=${job}` }", job.id)
    expect(region(page, "Why")).to_contain_text("room=none")
    page.get_by_role("link", name="Next page").click()
    expect(region(page, "Tasks").get_by_role("row").nth(1)).to_contain_text("main 51")
    page.get_by_role("link", name="Next page").click()
    expect(page.get_by_role("navigation", name="Pages")).to_contain_text("101 to 120 of 120")
    page.get_by_role("link", name="Previous page").click()
    expect(page.get_by_role("navigation", name="Pages")).to_contain_text("51 to 100 of 120")
    expect(region(page, "Tasks").get_by_role("row").nth(1)).to_contain_text("main 51")
    job.cancel()


def test_the_log_names_an_output_file_and_shows_its_end(page, live):
    path = live.folder / "<b>errors.txt"
    job = live.submit(["sh", "-c", f"echo '{MARKUP}' >&2; exit 1"], stderr=path)
    job.wait()
    open_view(page, live, f"task?job={job.id}&stage=main&index=1")
    expect(region(page, "Standard error")).to_have_text(MARKUP)
    expect(region(page, "Log")).to_contain_text(f"The end of {path} on n1")
