"""The labelling page in a real browser, used with the mistakes that people make."""

import csv
import json
import shutil
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from browsing import HOSTILE, HOSTILE_FILE, chromium, labelling, watched
from PIL import Image
from playwright.sync_api import expect
from processes import ended
from samples import write_classes

import fewlabel

pytestmark = pytest.mark.xdist_group("processes")
expect.set_options(timeout=60_000)  # only a hang takes this long
A, B, C = (f"down/down0{number}.png" for number in range(3))
# Made in the page, since on a busy machine two real presses may arrive far apart.
QUICK_KEYS = """(keys) => keys
  .map((key) => new KeyboardEvent("keydown", { key, bubbles: true }))
  .forEach((event) => document.activeElement.dispatchEvent(event))"""

GUESS_AFTER_A_NEW_ONE = """async () => {
  const { page } = await import(new URL("static/page.js", location));
  const { takeQueue } = await import(new URL("static/queue.js", location));
  const before = page.queue;
  const guessing = (label) => [{ ...before[0], guesses: [{ label }] }];
  page.queue = guessing("a;b");
  takeQueue({ ...page.state, held: guessing("c") });
  const { label } = page.queue[0].guesses[0];
  page.queue = before;
  return label;
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def file(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def opened(browser, data, dinov2, file):
    @contextmanager
    def open_page(labels, images=data / "train", *flags):
        file.write_text("path,label\n" + "".join(f"{n},{c}\n" for n, c in labels.items()))
        words = dinov2, images, "--labels", file, *flags
        with labelling(*words) as (server, address), watched(browser) as (page, trouble):
            page.goto(address)
            expect(page.locator("#stage img")).to_be_visible()
            yield page
            assert [line for line in trouble if "status of 400" not in line] == []
            assert "Warning" not in server.err.read_text()

    return open_page


def saved(path):
    return {row["path"]: row["label"] for row in csv.DictReader(path.read_text().splitlines())}


def done(page, last_action):
    expect(page.locator("#last")).to_contain_text(last_action)
    expect(page.locator("#saved")).to_contain_text("Saved")


def click(page, selector, **how):
    page.mouse.click(2, 2)  # elsewhere, so that two clicks on one spot are not a double click
    page.click(selector, **how)


def test_labels_from_nothing_survive_a_kill(browser, data, dinov2, file, tmp_path):
    images = shutil.copytree(data / "train", tmp_path / "images")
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
                page.mouse.click(2, 2)  # or the digit just before would be taken to begin the name
                keys[label] = str(len(keys) + 1)
                page.keyboard.type(label)
                page.keyboard.press("Shift+Enter")
                done(page, "New class")
            expect(page.locator("#name")).not_to_have_text(name)
        expect(page.locator("#count")).to_have_text("20 of 48 labelled")
        expect(page.locator("#estimate")).to_have_text("No estimate yet")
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
        expect(page.locator("#name")).to_have_text(HOSTILE_FILE)
        assert page.locator("#classes span").all_inner_texts() == list(keys)

        page.keyboard.press("Space")
        zoomed = page.locator("#stage.zoomed img[src$='/full']")
        expect(zoomed).to_have_js_property("naturalWidth", 24)
        page.keyboard.press("ArrowRight")
        expect(page.locator("#name")).not_to_have_text(HOSTILE_FILE)
        page.click("#again")
        expect(page.locator("#name")).to_have_text(HOSTILE_FILE)

        guess = page.inner_text("#guesses .marked span")
        page.keyboard.press("Enter")
        done(page, f"“{guess}” for {HOSTILE_FILE}")
        assert saved(file)[HOSTILE_FILE] == guess
        page.keyboard.press("Control+z")
        done(page, "Undone")
        assert saved(file) == given | {HOSTILE_FILE: ""}
        assert page.inner_text("#name") == HOSTILE_FILE

        expect(page.locator("#progress")).to_be_empty()
        page.keyboard.press("+")
        tiles = page.locator("#grid button")
        expect(tiles.first).to_have_attribute("title", HOSTILE_FILE)
        count, left_out = tiles.count(), tiles.nth(5).get_attribute("title")
        tiles.nth(5).click()
        page.keyboard.press("2")
        expect(page.locator("#count")).to_have_text(f"{19 + count} of 49 labelled")
        assert left_out not in saved(file)

        page.click("#finish")
        click(page, "#leave")
        expect(page.locator("#stage code")).to_contain_text("fewlabel fit")
        status, out, _ = ended(server)
        assert (status, json.loads(out)["added"], trouble) == (0, count - 1, [])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(address).port))


def test_slips_of_the_hand_do_no_harm(opened, file):
    with opened({A: "Pasture", B: "2", C: "Forest"}) as page:
        name = page.inner_text("#name")
        expect(page.locator("#guesses .marked")).to_be_visible()
        page.keyboard.type("Past")
        page.evaluate(QUICK_KEYS, ["Enter", "Enter"])
        expect(page.locator("#hint")).to_contain_text("too soon")
        done(page, f"“Pasture” for {name}")
        before, name = saved(file), page.inner_text("#name")
        assert len(before) == 4

        page.keyboard.type("unsung zebra 1\n")
        expect(page.locator("#hint")).to_contain_text("No class matches")
        for key in ("Backspace", "Delete", "Escape", "Backspace", "Delete"):
            page.keyboard.press(key)
        done(page, "“Pasture” for")
        assert (saved(file), page.inner_text("#name")) == (before, name)

        page.keyboard.press("2")
        done(page, f"“2” for {name}")
        page.dblclick("#classes button:has-text('Forest')")
        done(page, "“Forest” for")
        assert len(saved(file)) == 6

        before, name = saved(file), page.inner_text("#name")
        page.evaluate(QUICK_KEYS, ["3", "r"])
        done(page, "Undone")
        page.keyboard.type("d Straße")
        page.keyboard.press("Shift+Enter")
        done(page, "New class")
        assert saved(file) == before | {name: "3rd Straße"}
        expect(page.locator("#classes kbd")).to_have_text(["1", "2", "3", ""])
        page.keyboard.type("strasse")
        expect(page.locator("#classes .marked span")).to_have_text("3rd Straße")
        page.keyboard.press("Escape")

        file.write_text(f"path,label\n{B},2\n{A},Pasture\n")
        expect(page.locator("#classes span")).to_have_text(["2", "Pasture"])
        page.click("#restore")
        done(page, "Put back 4 answers")
        assert len(saved(file)) == 6


def write_plain(folder, count):
    """Images of plain colours, which even the tiny model tells apart, and their classes."""
    kinds, random = ("across", "checks", "down"), np.random.default_rng(0)
    labels = {f"{kind}/{kind}{n:02}.png": kind for kind in kinds for n in range(count)}
    for name in (*labels, "down/spare.png"):
        colour = 150 * np.eye(3)[kinds.index(name.split("/")[0])] + random.uniform(0, 80, 3)
        (image := folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 24), tuple(colour.astype(int))).save(image)
    return labels


def test_guesses_are_confirmed_in_bulk_and_the_model_is_saved(opened, file, tmp_path):
    labels = write_plain(tmp_path / "plain", 20)
    with opened({}, tmp_path / "plain") as page:
        while len(given := saved(file)) < 12:
            name = page.inner_text("#name")
            page.keyboard.type(name.split("/")[0])
            page.keyboard.press("Shift+Enter")
            done(page, name)
        expect(page.locator("#progress")).to_be_empty()
        page.click("#to-confirm")
        tiles = page.locator("#grid .tile")
        label = page.inner_text("#question b")
        names = [tile.get_attribute("title") for tile in tiles.all()]
        for width, height in ((360, 640), (740, 360), (1280, 720)):
            page.set_viewport_size({"width": width, "height": height})
            page.wait_for_timeout(50)
            assert min(tiles.first.bounding_box()[side] for side in ("width", "height")) >= 80

        tiles.nth(1).hover()
        page.keyboard.press("Space")
        expect(page.locator("#stage.zoomed img")).to_have_attribute("alt", names[1])
        page.keyboard.press("Escape")
        tiles.nth(0).click()
        click(page, "#guesses .marked")
        done(page, "but not 1")
        assert saved(file) == given | dict.fromkeys(names[1:], label)
        assert {labels.get(name, "down") for name in names} == {label}
        page.keyboard.press("Control+z")
        expect(page.locator("#grid [aria-pressed=false]")).to_have_attribute("title", names[0])
        assert saved(file) == given
        click(page, "#guesses .marked")
        expect(page.locator("#question b")).not_to_have_text(label)
        click(page, "#guesses .marked")
        expect(page.locator("#origin")).to_have_text("drawn at random")
        done(page, "images")
        page.keyboard.press("1")
        expect(tiles.first).to_be_visible()

        click(page, "#finish")
        click(page, "#save")
        page.wait_for_url("**/report", timeout=120_000)
        report = (tmp_path / "labels-model" / "report.html").read_text()
        assert f"<title>{page.title()}</title>" in report
    assert fewlabel.predict(tmp_path / "labels-model", tmp_path / "plain" / A).labels == ["down"]


def test_ticks_are_what_the_user_saw_and_outlast_an_undo(opened, data, file):
    labels = {
        A: "a;b",
        B: "a;b",
        C: "a;b",
        "across/across00.png": "b;c",
        "checks/checks00.png": "a;c",
    }
    with opened(labels, data / "train", "--multi-label") as page:
        ticked = page.locator("#classes [aria-pressed=true] span")
        expect(page.locator("#guesses .marked")).to_be_visible()
        assert page.evaluate(GUESS_AFTER_A_NEW_ONE) == "a;b"
        name, seen = page.inner_text("#name"), {*ticked.all_inner_texts()} ^ {"c"}
        page.keyboard.press("3")
        page.keyboard.press("Enter")
        done(page, name)
        assert saved(file)[name] == (";".join(sorted(seen)) or "none")
        page.keyboard.press("Control+z")
        done(page, "Undone")
        expect(ticked).to_have_text(sorted(seen))

        click(page, "#to-review")
        tile = "[data-section='class a'] .tile[title='{}']".format
        click(page, tile(A))
        page.keyboard.press("1")
        click(page, tile(B))
        expect(ticked).to_have_text(["b"])
        page.keyboard.press("Enter")
        done(page, "2 images")
        assert saved(file) == labels | {A: "b", B: "b"}


def test_labels_and_classes_are_corrected_in_the_gallery(opened, file, tmp_path):
    labels = write_plain(tmp_path / "plain", 11)
    with opened(labels | {A: "across"}, tmp_path / "plain") as page:
        expect(page.locator("#estimate")).to_contain_text("Accuracy about")
        expect(page.locator("#basis")).to_contain_text("not a random sample")
        page.click("#to-review")
        worst = page.locator("[data-section=doubtful] .tile").first
        expect(worst).to_have_attribute("title", A)
        page.keyboard.press("Tab")  # so that the focus is the keyboard's
        worst.focus()
        page.keyboard.press("Space")
        page.keyboard.type("do\n")
        done(page, "in place of “across”")
        expect(page.locator(".tile:focus")).to_have_count(1)
        assert saved(file) == labels

        click(page, f"[data-section='class down'] .tile[title='{B}']")
        page.keyboard.press("Delete")
        done(page, "Cleared")
        assert saved(file) == labels | {B: ""}
        page.reload()  # the history is the server's
        done(page, "Cleared")
        for key, text, label in (
            ("z", "Undone", "down"),
            ("y", "Redone", ""),
            ("z", "Undone", "down"),
        ):
            page.keyboard.press(f"Control+{key}")
            done(page, text)
            assert saved(file)[B] == label

        click(page, "#edit")
        page.fill("#new-name", "Down")
        page.keyboard.press("Enter")
        expect(page.locator("#refusal")).to_contain_text("a class already")
        page.select_option("#merged-into", "checks")
        click(page, "#merge button")
        done(page, "Merged “across” into “checks” (11 labels)")
        expect(page.locator("#classes span")).to_have_text(["checks", "down"])
        expect(page.locator("#editor")).to_be_hidden()
        page.keyboard.press("Control+z")
        done(page, "Undone")
        assert saved(file) == labels


def test_fifty_long_names_are_quick_to_give_on_any_screen(opened, file, tmp_path):
    names = write_classes(tmp_path / "more", count=18, seed=2)
    classes = [f"Weld seam with a long crack along its edge of grade {n}" for n in range(50)]
    classes[:2] = "a", "b"
    labels = dict(zip(names, classes, strict=False)) | {names[-1]: ""}  # which is asked about first
    with opened(labels, tmp_path / "more") as page:
        expect(page.locator("#guesses button")).to_have_count(3)
        assert len({page.locator(f"#classes [title={n}]").bounding_box()["y"] for n in "ab"}) == 1
        for width, height in ((1280, 640), (740, 360), (360, 640)):
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.locator("#stage img").bounding_box()["height"] > 150
            for part in ("#stage img", "#guesses .marked", "#typed", "#skip", "#undo", "#estimate"):
                expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        name = page.inner_text("#name")
        page.keyboard.type("cra 4\n")
        done(page, name)
        assert saved(file)[name] == classes[4]
