"""The labelling page and the report, in a real browser."""

import csv
import json
import shutil
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from browsing import HOSTILE, HOSTILE_FILE, chromium, labelling, watched
from playwright.sync_api import expect
from processes import ended

import fewlabel

pytestmark = pytest.mark.xdist_group("processes")
expect.set_options(timeout=60_000)  # only a hang takes this long


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def saved(path):
    return {row["path"]: row["label"] for row in csv.DictReader(path.read_text().splitlines())}


def test_labels_from_nothing_survive_a_kill(browser, data, dinov2, tmp_path):
    images, file = shutil.copytree(data / "train", tmp_path / "images"), tmp_path / "labels.csv"
    words, given, keys = (dinov2, images, "--labels", file), {}, {}
    with labelling(*words) as (server, address), watched(browser) as (page, trouble):
        page.goto(address)
        expect(page.locator("#stage img")).to_be_visible()
        while len(given) < 20:
            name = page.inner_text("#name")
            given[name] = label = name.split("/")[0].replace("down", HOSTILE)
            if label in keys:
                page.keyboard.press(keys[label])
            else:
                keys[label] = str(len(keys) + 1)
                page.keyboard.press("n")
                page.keyboard.type(f"{label}\n")
            expect(page.locator("#name")).not_to_have_text(name)
        expect(page.locator("#count")).to_have_text("20 of 48 labelled")
        expect(page.locator("#estimate")).to_contain_text("Estimated accuracy")
        assert HOSTILE in page.locator("#classes span").all_inner_texts()
        assert trouble == []
        listening = [c for c in psutil.Process(server.pid).net_connections() if not c.raddr]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        with pytest.raises(fewlabel.InputError, match="Another `fewlabel label`"):
            fewlabel.label(dinov2, images, file, browser=False)

        server.kill()
        server.wait()
        name = page.inner_text("#name")
        page.keyboard.press("1")
        expect(page.locator("#problem")).to_contain_text("Not saved")
        expect(page.locator("#name")).to_have_text(name)
    assert saved(file) == given

    shutil.copy(images / "down" / "down00.png", images / HOSTILE_FILE)
    file.write_text(file.read_text() + f"{HOSTILE_FILE},\n")  # a blank row is shown first
    with labelling(*words, "--json") as (server, address), watched(browser) as (page, trouble):
        page.goto(address)
        expect(page.locator("#count")).to_have_text("20 of 49 labelled")
        expect(page.locator("#name")).to_have_text(HOSTILE_FILE)
        assert page.locator("#classes span").all_inner_texts() == list(keys)

        page.keyboard.press("z")
        expect(page.locator("#stage.zoomed img[src$='/full']")).to_have_js_property(
            "naturalWidth", 24
        )
        page.keyboard.press("s")
        expect(page.locator("#name")).not_to_have_text(HOSTILE_FILE)
        page.keyboard.press("u")
        expect(page.locator("#name")).to_have_text(HOSTILE_FILE)

        expect(page.locator("#prompt")).to_contain_text("The model guesses")
        guess = page.inner_text("#classes .guess span")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("21 of 49 labelled")
        assert saved(file)[HOSTILE_FILE] == guess
        page.keyboard.press("u")
        expect(page.locator("#count")).to_have_text("20 of 49 labelled")
        assert saved(file) == given | {HOSTILE_FILE: ""}

        expect(page.locator("#progress")).to_be_empty()
        page.keyboard.press("g")
        tiles = page.locator("#grid button")
        expect(tiles).to_have_count(24)
        left_out = tiles.nth(5).get_attribute("title")
        tiles.nth(5).click()
        page.keyboard.press("2")
        expect(page.locator("#count")).to_have_text("43 of 49 labelled")
        assert left_out not in saved(file)

        page.set_viewport_size({"width": 380, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        page.click("#finish")
        expect(page.locator("#stage")).to_contain_text("Finished")
        status, out, _ = ended(server)
        assert (status, json.loads(out)["added"], trouble) == (0, 23, [])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(address).port))
