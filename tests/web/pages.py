"""Finds the way around the page."""

from playwright.sync_api import expect

from tests.web.client import new_link


def open_view(page, cluster, view="overview", user="home"):
    page.goto(new_link(cluster, user))
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    go_to(page, view)


def go_to(page, view):
    """A click on the view before could be lost, if that is replaced while the button is down."""
    page.evaluate("view => { location.hash = `#/${view}` }", view)
    expect(page.locator(f".view[data-key^='{view.partition('?')[0]},']")).to_be_visible()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def figure(page, label):
    return page.locator(".figure", has_text=label)
