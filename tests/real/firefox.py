"""The dashboard, in the system's Firefox, which Playwright cannot drive."""

import shutil

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

from tests.web.test_browser import MARKUP, live  # noqa: F401


@pytest.fixture
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("-headless")
    driver = shutil.which("geckodriver")
    assert driver, "without one, Selenium would download its own"
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        yield browser


@pytest.mark.timeout(600)
def test_each_view_shows_and_follows_a_shrink_and_markup_stays_text(firefox, live, tmp_path):  # noqa: F811
    until = WebDriverWait(firefox, 60, ignored_exceptions=[StaleElementReferenceException]).until

    def shows(text, place="main"):
        until(lambda _: text in firefox.find_element("css selector", place).text, text)

    job = live.submit(["sh", "-c", "echo from the task; sleep 900"], name=MARKUP, cores=4)
    firefox.get(live.cli("dashboard").stdout.strip())
    shows("No task is suspended")
    live.set_cores("n1", 1)
    shows("n1 shrank to 1 core")
    firefox.save_screenshot(tmp_path / "overview.png")

    for view, text in {
        "nodes": "n1",
        "node?name=n1": f"room={MARKUP}",
        "queues": "short",
        "jobs": MARKUP,
        f"job?job={job.id}": "resumes when n1 has 4 cores free",
    }.items():
        firefox.execute_script("location.hash = arguments[0]", f"#/{view}")
        shows(text, f".view[data-key^='{view.partition('?')[0]},']")
        assert not firefox.find_elements("css selector", "main img")

    until(lambda _: firefox.find_element("css selector", "a[href^='#/task']").click() is None)
    shows("from the task")
    firefox.find_element("xpath", "//button[normalize-space()='Sign out']").click()
    shows("Signed out")
