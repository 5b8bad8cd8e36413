"""The report in a real browser: on a laptop, on a phone and in print."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from browsing import HOSTILE, HOSTILE_FILE, chromium, watched
from narrow import narrow_networks
from pypdfium2 import PdfDocument

import fewlabel

pytestmark = pytest.mark.xdist_group("report page")
PHONE = {"width": 380, "height": 740}
CLASSES = [f"a class with quite a long name, number {number}" for number in range(50)]
# The cells whose text cannot be read where it is: hidden, off the page, spilling over, or tiny.
_ILLEGIBLE = """(cells, leastSize) => cells.filter(cell => {
  const box = cell.getBoundingClientRect();
  return cell.textContent.trim() && (
    !box.width || box.left < 0 || box.right > innerWidth || cell.scrollWidth > cell.clientWidth + 1
    || parseFloat(getComputedStyle(cell).fontSize) < leastSize);
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def fifty(dinov2, tmp_path_factory):
    """The report on 50 classes of noise: a model at chance, and pictures that barely compress."""
    images = np.random.default_rng(0).integers(0, 256, (200, 160, 160, 3), dtype=np.uint8)
    labels, run = [*CLASSES, *CLASSES, *[None] * 100], tmp_path_factory.mktemp("fifty")
    with narrow_networks():
        return Path(fewlabel.fit(images, labels, run, init=dinov2, steps=2, image_size=16).report)


@pytest.fixture
def page(browser, fifty):
    with watched(browser, offline=True) as (opened, trouble):
        opened.goto(fifty.as_uri())
        yield opened
        assert trouble == []


def test_fifty_classes_fit_in_five_megabytes_and_can_be_told_apart(page, fifty):
    assert fifty.stat().st_size < 5e6 and page.locator("img").count() > 40
    assert "not clearly better than guessing" in page.inner_text("h1")
    assert page.inner_text(".step").startswith("Do not use")
    assert len(set(page.locator(".matrix tbody th").all_inner_texts())) == 20
    keys = page.locator(".legend b").all_inner_texts()
    assert len(set(keys)) == len(keys) > 12
    assert set(page.locator("#map text").all_text_contents()) == set(keys)
    assert page.locator("td, tbody th").evaluate_all(_ILLEGIBLE, 8) == []


def test_a_phone_shows_every_figure(page):
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.locator(".classes :is(td, tbody th)").evaluate_all(_ILLEGIBLE, 12) == []


def test_print_keeps_the_bars_the_columns_and_the_legend(page):
    page.locator("img").evaluate_all("all => all.forEach(image => image.remove())")  # for speed
    sheets = PdfDocument(io.BytesIO(page.pdf(format="A4")))  # without backgrounds, as by default
    text = "".join("".join(sheet.get_textpage().get_text_range().split()) for sheet in sheets)
    text = text.replace("\ufffe", "-")  # how PDFium gives a hyphen at the end of a line
    for part in page.locator(".classes td, .legend li, pre").all_text_contents():
        assert "".join(part.split()) in text
    pixels = np.asarray(sheets[1].render().to_pil().convert("RGB"))  # a sheet of the class table
    assert (pixels == (0x8F, 0xB8, 0xF5)).all(axis=2).sum() > 1000
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 between its margins
    assert page.locator("td, tbody th").evaluate_all(_ILLEGIBLE, 5) == []


def test_the_report_stands_alone_and_shows_names_as_text(browser, data, dinov2, tmp_path):
    images = shutil.copytree(data / "train", tmp_path / "images")
    shutil.copy(images / "down" / "down00.png", images / HOSTILE_FILE)
    (images / f"broken{HOSTILE_FILE}").touch()
    rows = csv.DictReader((data / "labels.csv").read_text().splitlines())
    labels = {row["path"]: row["label"].replace("down", HOSTILE) for row in rows}
    result = fewlabel.fit(images, labels, tmp_path / "<b>run", init=dinov2, steps=20)
    alone = shutil.move(result.report, tmp_path / "alone.html")
    shutil.rmtree(images)
    with watched(browser, viewport=PHONE) as (page, trouble):
        page.goto(alone.as_uri())
        assert not page.is_visible("#views")
        page.click("summary")
        assert page.is_visible("#views") and result.verdict == page.inner_text("h1")
        assert HOSTILE in page.locator(".classes th").all_inner_texts()
        assert HOSTILE_FILE in page.text_content("#map") and "<b>run" in page.inner_text(".run")
        assert f"broken{HOSTILE_FILE}" in page.inner_text("#skipped")
        assert page.locator("script, [onerror]").count() == 0
        for part in ("heat", "uncertain", "views"):
            widths = page.locator(f"#{part} img").evaluate_all(
                "all => all.map(i => i.naturalWidth)"
            )
            assert widths and min(widths) > 0, part
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        assert trouble == []
