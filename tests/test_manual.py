"""The built manual, opened from a disk with no network."""

import subprocess
import sys
from pathlib import Path

import pytest
from browsing import chromium, watched
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("manual")
_CUT_OFF = """tables => tables.filter(table => {
  const room = table.closest("article").getBoundingClientRect().right + 1;
  return table.getBoundingClientRect().right > room || table.scrollWidth > table.clientWidth + 1;
}).map(table => table.textContent.slice(0, 60))"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    words = [sys.executable, "-m", "mkdocs", "build", "--strict", "--quiet", "--site-dir", folder]
    subprocess.run(words, cwd=Path(__file__).parent.parent, check=True)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with watched(browser, offline=True) as (opened, trouble):
        yield opened
        assert trouble == []


def test_search_finds_a_section(page, site):
    page.goto((site / "index.html").as_uri())
    page.locator("input[name=query]").press_sequentially("torchrun")
    page.locator(".md-search-result__link[href*='long-runs.html']").first.click(timeout=60_000)
    expect(page.locator("article.md-content__inner")).to_contain_text("torchrun")


@pytest.mark.parametrize("option", ["--budget", "--max-error", "--sort-into", "--no-browser"])
def test_search_finds_an_option_that_is_typed_with_its_dashes(page, site, option):
    page.goto((site / "index.html").as_uri())
    page.locator("input[name=query]").press_sequentially(option)
    expect(page.locator(".md-search-result__list")).to_contain_text(option, timeout=60_000)


def test_every_table_is_whole_on_a_laptop_and_a_phone(page, site):
    files = [file for file in sorted(site.glob("*.html")) if "<table>" in file.read_text()]
    assert len(files) > 5
    for file in files:
        page.goto(file.as_uri())
        tables = page.locator("article table")
        assert "\\|" not in "".join(tables.all_text_contents()), file.name
        for width in (380, 1280):
            page.set_viewport_size({"width": width, "height": 740})
            assert tables.evaluate_all(_CUT_OFF) == [], (file.name, width)
