"""The page, in Chromium, on a cluster with many queues and jobs, long logs and a restart."""

import re
import signal
import subprocess

import pytest
from msgspec import msgpack
from playwright.sync_api import expect

from tests.harness import LiveCluster, eventually
from tests.web.client import Visitor, new_link
from tests.web.pages import figure, go_to, open_view, region

QUEUES = [*(f"group{n}" for n in range(7)), "wet.a", "wet.b"]
CONFIG = '[scheduling]\ndefault_queue = "group0"\n' + "".join(f"[queue.{q}]\n" for q in QUEUES)
LONG_NAME = "align-" + "the-reads-of-a-sample-" * 3 + "Zebrafish"
FOR_EVER = ["sleep", "600"]
PHONE = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def running_lab(tmp_path_factory):
    cluster = LiveCluster(tmp_path_factory.mktemp("lab"))
    try:
        cluster.start(CONFIG)
        cluster.start_agent("n2", 4, wait=False)
        cluster.start_agent("n1", 4, "--resource", "gpu=2")
        cluster.wait_for_node("n2")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def lab(running_lab):
    yield running_lab
    live = [job for job in running_lab.client.jobs() if not job.ended_at]
    jobs = [running_lab.client.job(job.id) for job in live]
    for job in jobs:
        job.cancel()
    running_lab.client.wait_all(jobs)


def wait_until_running(job, tasks=1):
    eventually(lambda: job.status().counts.get("running") == tasks)


def is_whole_on_the_screen(locator):
    expect(locator).to_be_visible()
    return locator.evaluate(
        """element => {
            const range = new Range();
            range.selectNodeContents(element);
            const [text, cell] = [range, element.closest("td")].map(e => e.getBoundingClientRect());
            return text.left >= 0 && text.right <= Math.min(cell.right + 1, innerWidth);
        }"""
    )


def test_a_job_is_found_among_many_and_pages_turn_both_ways(page, lab):
    sought = lab.submit(["true"], name=LONG_NAME, queue="wet.b", begin="1h")
    lab.client.submit_many([["true"]] * 110, name="filler", queue="group1", begin="1h")
    open_view(page, lab, "jobs?find=filler")
    pages = page.get_by_role("navigation", name="Pages")
    for turn, shown in [("Next", "51 to 100"), ("Next", "101 to 110"), ("Previous", "51 to 100")]:
        pages.get_by_role("link", name=turn).click()
        expect(pages).to_contain_text(f"{shown} of 110")

    link = page.get_by_role("link", name=LONG_NAME)
    user = sought.status().user
    for words in ("zebraf", f"#{sought.id}", f"{user[1:]} reads"):
        page.get_by_role("searchbox").fill("no such thing")
        expect(page.get_by_role("main")).to_contain_text("No job matches")
        page.get_by_role("searchbox").fill(words)
        expect(pages).to_have_text("1 to 1 of 1")
        assert is_whole_on_the_screen(link)
    page.get_by_role("searchbox").fill("")
    expect(pages).to_contain_text("1 to 50 of")
    page.get_by_role("combobox").select_option("wet")
    expect(link).to_be_visible()
    expect(page.get_by_role("link", name="filler")).to_have_count(0)
    link.click()
    expect(figure(page, "Begins in")).to_contain_text("Not before")


@pytest.mark.parametrize("then", ["", "; sleep 600"], ids=["ended", "running"])
def test_a_long_log_opens_at_its_end_and_a_progress_bar_takes_one_line(page, lab, then):
    mark = f"written{len(then)}"
    bars = r"a 1%%\rab 50%%\r\033[Kz 9\nb 1\n\033[2A\rz 100%%\n\rb 2\b3\r\n"
    job = lab.submit(["sh", "-c", f"seq 2000000; printf '{bars}' >&2; touch $0{then}", mark])
    eventually((lab.folder / mark).exists)
    if not then:
        job.wait()
    sizes = []
    page.on("response", lambda r: "/log?" in r.url and sizes.append(r.headers["content-length"]))
    open_view(page, lab, f"task?job={job.id}&stage=main&index=1")
    expect(output := region(page, "Standard output")).to_contain_text("1999999\n2000000")
    assert sum(map(int, sizes)) < 5_000_000
    assert re.match(r"19\d{5}\n", output.text_content())
    assert output.evaluate("e => e.scrollHeight - e.scrollTop - e.clientHeight") < 2
    expect(region(page, "Log")).to_contain_text("Only the end")
    expect(errors := region(page, "Standard error")).to_contain_text("b 3")
    assert errors.text_content() == "z 100%\nb 3\n"


def test_a_terminal_draws_the_same_however_its_input_is_cut(page, lab):
    open_view(page, lab)
    drawn = page.evaluate(
        """async text => {
            const { Terminal } = await import("./terminal.js");
            return [...text].map((_, at) => {
                const terminal = new Terminal();
                terminal.write(text.slice(0, at));
                terminal.write(text.slice(at));
                return terminal.text;
            });
        }""",
        "\x1b[?25l\x1b[1;31m██ 10%\x1b[0m\r███\x1b[K\r\nold\x1b[2K\x1b[3Gnew\x1b[999999999C\n",
    )
    assert set(drawn) == {"███\n  new\n"}


def test_an_ended_stage_of_a_running_job_shows_its_tasks_and_why_one_failed(page, lab):
    rows = "".join(f"s{n},{int(n == 7)}\n" for n in range(1, 9))
    (lab.folder / "rows.csv").write_text(f"sample,code\n{rows}")
    (file := lab.folder / "two.toml").write_text(
        f"""
        [stage.check]
        each_row = "{lab.folder}/rows.csv"
        memory = "100M"
        command = 'exit $SLACKTIDE_ROW_CODE # {"padding " * 100}the end'
        [stage.wait]
        after_any = ["check"]
        array = "1-60"
        cores = 4
        command = "sleep 600"
        """
    )
    job = lab.submit(file)
    eventually(lambda: job.status().stages[1].counts.get("running") == 2)
    open_view(page, lab, f"job?job={job.id}")
    expect(region(page, "Why").get_by_role("listitem").first).to_contain_text("check 7")
    expect(stages := region(page, "Stages")).to_contain_text("100 MiB asked")
    assert "…" in stages.inner_text()
    assert "the end" not in stages.inner_text()
    stages.get_by_text("characters").click()
    expect(stages).to_contain_text("the end", use_inner_text=True)
    stages.get_by_role("link", name="check").click()
    expect(page.get_by_role("navigation", name="Pages")).to_have_text("1 to 8 of 8")

    page.set_viewport_size(PHONE)
    row = region(page, "Tasks").get_by_role("row", name="SAMPLE=s7 CODE=1")
    assert is_whole_on_the_screen(row.locator(".reason"))
    expect(row.locator(".reason")).to_contain_text("code 1")
    row.get_by_role("link", name="check 7").click()
    expect(region(page, "Row")).to_contain_text("SAMPLEs7")
    expect(figure(page, "Memory used")).to_contain_text("100 MiB asked")
    go_to(page, "jobs")
    assert is_whole_on_the_screen(page.get_by_text("8 / 68"))
    assert is_whole_on_the_screen(page.locator(".states", has_text="1 failed, 2 running"))


def test_the_busy_queue_is_shown_with_exact_cores_and_no_progress_yet(page, lab):
    job = lab.submit(FOR_EVER, array="1-4", cores=0.49, queue="wet.b", estimate="10m")
    wait_until_running(job, 4)
    open_view(page, lab, f"job?job={job.id}")
    expect(ended := figure(page, "Tasks ended")).to_contain_text("0 of 4")
    expect(ended.get_by_role("img", name="4 running").locator("rect")).to_have_count(0)
    expect(page.get_by_role("main")).to_contain_text(re.compile(r"Likely end: .*\d to .*\d"))
    go_to(page, "overview")
    expect(figure(page, "Cores in use").locator("strong")).to_have_text("1.96")
    expect(region(page, "Queues").get_by_role("row", name="wet.b")).to_contain_text("1.96")
    expect(region(page, "Queues")).to_contain_text("6 busiest of 9")
    go_to(page, "queues")
    expect(region(page, "Fair share").get_by_role("row", name=job.status().user)).to_be_visible()


def test_a_task_that_spans_nodes_names_them_all_and_counts_once(page, lab):
    job = lab.submit(FOR_EVER, nodes=2, name="spanning")
    wait_until_running(job)
    open_view(page, lab)
    expect(figure(page, "Tasks running").locator("strong")).to_have_text("1")
    for node in ("n1", "n2"):
        go_to(page, f"node?name={node}")
        page.get_by_role("link", name="Their jobs").click()
        expect(page.get_by_role("navigation", name="Pages")).to_have_text("1 to 1 of 1")
    page.get_by_role("link", name="spanning").click()
    expect(region(page, "Stages")).to_contain_text("1 core on each of 2 nodes")
    region(page, "Tasks").get_by_role("link", name="main 1").click()
    expect(region(page, "Nodes")).to_contain_text(re.compile("n1, n2|n2, n1"))


def test_a_slurm_job_shows_its_script_to_its_owner_alone(page, lab):
    (script := lab.folder / "fold.sh").write_text("#!/bin/sh\nprintf 'é\\n'\nsleep 600\n")
    sbatch = f"{lab.cli('slurm-path').stdout.strip()}/sbatch"
    command = [sbatch, "--parsable", "fold.sh", "two words"]
    job = int(subprocess.check_output(command, cwd=lab.folder, env=lab.env).partition(b";")[0])
    open_view(page, lab, f"job?job={job}")
    shown = [f"sbatch {script} 'two words'", script.read_text()]
    expect(region(page, "Stages").locator("code")).to_have_text(shown)
    lab.login("bo").close()
    assert "sleep" not in Visitor(new_link(lab, "bo")).sign_in().view("job", job=job).text


def test_a_hung_server_is_doubted_before_a_request_gives_up(page, lab):
    open_view(page, lab)
    expect(pulse := page.locator(".pulse")).to_have_text("Live")
    # No request of the page's times out, so only its own doubt can say that the server is away.
    page.evaluate("() => { AbortSignal.timeout = () => new AbortController().signal }")
    page.wait_for_event("requestfinished")
    lab.server.send_signal(signal.SIGSTOP)
    try:
        expect(pulse).to_have_text("Away")
    finally:
        lab.server.send_signal(signal.SIGCONT)
    expect(pulse).to_have_text("Live")


def test_a_hundred_waiting_stages_leave_room_in_why_for_one_that_went_wrong(lab):
    stages = "".join(f'[stage.s{n}]\ncommand = "true"\n' for n in range(102))
    (file := lab.folder / "wide.toml").write_text(stages)
    job = lab.submit(file, begin="1h")
    job.cancel(stage="s101")
    assert [why.stage for why in job.why().explanations if why.state == "cancelled"] == ["s101"]


def test_a_restart_keeps_the_history_and_signing_in_again_the_page(page, lab):
    lab.set_cores("n1", 3)
    open_view(page, lab, "node?name=n1")
    expect(region(page, "Latest shrinks")).to_contain_text("4 → 3")
    lab.submit(FOR_EVER, cores=3, resource={"gpu": 1})
    expect(figure(page, "GPUs in use")).to_contain_text("1 of 2")
    saved = "SELECT sample FROM used_cores ORDER BY at DESC LIMIT 1"
    eventually(lambda: msgpack.decode(lab.journal_says(saved)) == {"n1": 3000})
    lab.server.kill()
    lab.server.wait()
    last_saved_at = lab.journal_says("SELECT max(at) FROM used_cores")
    lab.start_server()
    expect(page.get_by_role("heading", level=1)).to_have_text("Signed out")

    tab = page.context.new_page()
    tab.goto(new_link(lab))
    for each in (tab, page):
        expect(each.get_by_role("heading", level=1)).to_have_text("n1")
    tab.close()
    go_to(page, "nodes")
    expect(page.locator(".node", has_text="n1")).to_contain_text("1 shrink in the last day")
    visitor = Visitor(new_link(lab)).sign_in()

    def past_is_known():
        chart = visitor.view("node", name="n1").json["chart"]
        part = (last_saved_at - chart["start"]) / (chart["end"] - chart["start"])
        point = int(part * len(chart["used"]))
        return 3 in chart["used"][max(point - 1, 0) : point + 2]

    eventually(past_is_known)
    lab.set_cores("n1", 4)
