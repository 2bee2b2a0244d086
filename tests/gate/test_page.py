"""The HTML page in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import initaudit
from initaudit.report import page
from initaudit.report.outcome import Run
from tests.gate.support import HOSTILE, ROOT, deep_outcome, layer, outcome

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must make no request of its own and raise no error or dialog."""
    tab, events, file = browser.new_page(), [], tmp_path / "report.html"
    tab.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        tab.on(kind, lambda event: events.append(event))

    def load(html):
        file.write_text(html, encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield load
    tab.close()
    assert events == [file.as_uri()]


def test_a_real_model_has_every_chart(show):
    report = initaudit.audit(ROOT / "examples/mlp.onnx", details=True)
    tab = show(report.render("html"))
    captions = " ".join(tab.locator("figcaption").all_inner_texts())
    for caption in ("Signal and gradient by depth", "expected", "Values", "Singular values"):
        assert caption in captions
    assert tab.locator("polyline").first.bounding_box()["height"] > 50
    assert tab.locator("tbody tr").count() == len(report.layers)


def test_a_finding_and_its_layer_link_to_each_other_among_500(show):
    tab = show(page.render(Run([deep_outcome()])))
    tab.set_viewport_size({"width": 420, "height": 700})
    tab.locator(".finding a").click()
    row = tab.locator("tr:target")
    assert row.inner_text().startswith("blocks.62.up.weight")
    assert 0 <= row.bounding_box()["y"] < 700
    row.locator("a").click()
    assert "scheme-mismatch" in tab.locator("article:target").inner_text()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 420


def test_hostile_names_stay_text_in_a_notebook_too(show):
    hostile = outcome([layer(name) for name in HOSTILE], HOSTILE, HOSTILE[0])
    cells = initaudit.Report(hostile)._repr_html_() + initaudit.Report(hostile)._repr_html_()
    tab = show(f"<!DOCTYPE html><meta charset=utf-8><h2 id=own>A notebook</h2>{cells}")
    assert tab.locator("script, img").count() == 0
    assert tab.locator("td").first.inner_text() == HOSTILE[0]
    ids = tab.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))
    assert tab.evaluate("getComputedStyle(document.getElementById('own')).fontSize") == "24px"
