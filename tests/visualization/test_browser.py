"""Review a report in headless Chromium, and rerun with the list that it saves."""

from pathlib import Path

import pytest
from chromium import launch_chromium
from helpers import read_manifest
from report_pages import write_disc_dataset

from augctl.visualization.report import gallery

pytestmark = pytest.mark.browser
MARKUP_NAME = '<img src=x onerror=alert(1)> "it\'s" é'


@pytest.fixture
def page(run_cli, monkeypatch):
    """The report of 18 samples, open from disk. Any error, dialog or request fails the test."""
    monkeypatch.setattr(gallery, "MAX_SHOWN_SAMPLES", 14)
    run_cli("expand", write_disc_dataset([MARKUP_NAME, *"bcdef"]), "out", "-n", 3)
    run_cli("report", "out", "report.html")
    url, events = Path("report.html").absolute().as_uri(), []
    with launch_chromium() as browser:
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda detail: events.append(detail))
        page.on("request", lambda request: request.url == url or events.append(request))
        page.goto(url)
        yield page
    assert not events


def list_visible_names(page):
    page.locator("#unplotted").evaluate("details => details.open = true")
    return set(page.locator(".entry:visible bdi:first-of-type").filter(has_text="_aug").all_inner_texts())


def test_filters_select_by_case_by_operation_and_at_random(page):
    samples = [record for record in read_manifest()[1] if record["steps"]]
    assert list_visible_names(page) == {record["id"] for record in samples}
    page.select_option("#case", label=MARKUP_NAME)
    assert list_visible_names(page) == {f"{MARKUP_NAME}_aug00{number}" for number in (1, 2, 3)}
    page.select_option("#case", "")
    page.select_option("#operation", "gamma")
    expected = {record["id"] for record in samples if any(step["op"] == "gamma" for step in record["steps"])}
    assert list_visible_names(page) == expected and 0 < len(expected) < len(samples)
    page.select_option("#operation", "")
    page.select_option("#selection", "random")
    assert len(list_visible_names(page)) == page.locator("article:visible").count() == 4


def test_contours_are_toggled_by_mouse_and_keyboard(page):
    figure = page.locator("figure.sample svg").first
    with_contours = figure.screenshot()
    page.uncheck("#contours")
    assert figure.screenshot() != with_contours
    page.keyboard.press("c")
    assert figure.screenshot() == with_contours


def test_a_rerun_replaces_the_samples_that_were_rejected_by_keyboard(page, run_cli):
    rejected = {f"{MARKUP_NAME}_aug002", page.locator("#unplotted bdi").last.text_content()}
    before = list_visible_names(page)
    for name in rejected:
        page.get_by_label(f"Reject {name}", exact=True).press("Space")
    page.reload()
    page.select_option("#selection", "rejected")
    assert list_visible_names(page) == rejected
    with page.expect_download() as download:
        page.locator("#save").press("Enter")
    download.value.save_as("rejected.txt")
    assert sorted(Path("rejected.txt").read_text("utf-8").splitlines()) == sorted(rejected)

    run_cli("expand", "data", "out", "-n", 3, "--reject", "rejected.txt")
    run_cli("verify", "out")
    run_cli("report", "out", "report.html")
    page.reload()
    page.select_option("#selection", "")
    after = list_visible_names(page)
    assert before - after == rejected and len(after) == len(before)
    assert page.locator("#save").is_disabled() and "2 samples were rejected" in page.inner_text("#methods")


def test_a_narrow_window_does_not_scroll_sideways_and_a_print_has_no_controls(page):
    page.set_viewport_size({"width": 340, "height": 700})
    for is_enlarged in (False, True):
        page.set_checked("#enlarge", is_enlarged)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.emulate_media(media="print")
    assert page.locator("input:visible, select:visible, button:visible").count() == 0
    assert page.locator(".privacy").is_visible()
