import csv
import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewlabel.data import cache
from fewlabel.data.decode import decode_centre, decode_whole
from fewlabel.data.labels import read_labels
from fewlabel.data.scan import fingerprint, first, scan, spread
from fewlabel.data.tables import protect, unprotect, write_table
from fewlabel.errors import InputError


def save(path, colour="red", size=(8, 8), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)
    return path


def test_scanning(tmp_path):
    for name in ["a.JPG", "deep/er/é b.png", ".hidden/c.png", "._a.png", "__MACOSX/d.png"]:
        save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "png").touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "er")
    assert list(scan(tmp_path)) == ["a.JPG", "deep/er/é b.png", "link/é b.png"]


def test_any_first_part_of_a_spread_is_even():
    images = {f"{folder}/{n:04}": None for folder in "abcd" for n in range(1000)}
    counts = Counter(name[0] for name in first(spread(images, seed=3), 100))
    assert all(23 <= counts[folder] <= 27 for folder in "abcd")


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    for folder, colour in [("one", "red"), ("copy", "red"), ("other", "blue")]:
        save(tmp_path / folder / "a.bmp", colour)
    one, copy, other = (fingerprint(scan(tmp_path / name)) for name in ("one", "copy", "other"))
    assert one == copy != other


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.png", "L", 90, (90, 90, 90)),
        ("bits.png", "1", 1, (255, 255, 255)),
        ("palette.gif", "P", (0, 128, 255), (0, 128, 255)),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("ink.tiff", "CMYK", (255, 0, 0, 0), (0, 255, 255)),
    ],
)
def test_modes_become_rgb(name, mode, colour, expected, tmp_path):
    assert (decode_whole(save(tmp_path / name, colour, mode=mode), side=4).pixels == expected).all()


def test_photos_are_turned_upright(tmp_path):
    image, exif = Image.new("RGB", (160, 80), "white"), Image.Exif()
    image.paste("black", (0, 0, 80, 80))
    exif[0x0112] = 6  # shown turned clockwise, so the left half is on top
    image.save(tmp_path / "photo.jpg", exif=exif)
    decoded = decode_whole(tmp_path / "photo.jpg", side=8)
    assert decoded.shape == (160, 80)
    assert decoded.pixels[:3].max() < 20 and decoded.pixels[5:].min() > 235


def test_the_centre_crop_is_224_of_256(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(256, 300, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    decoded = decode_centre(tmp_path / "a.png", side=224, crop_fraction=224 / 256)
    assert (decoded.pixels == pixels[16:240, 38:262]).all()


def test_images_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    path = save(tmp_path / "a.png")
    save(tmp_path / "deep.png", 4000, mode="I;16")
    (tmp_path / "cut.png").write_bytes(path.read_bytes()[:45])

    def decoded():
        skipped = {}
        pixels = cache.decode_once(scan(tmp_path), side=4, skipped=skipped).pixels
        assert list(skipped) == ["cut.png", "deep.png"] and "16-bit" in skipped["deep.png"]
        return pixels[:, 0, 0].tolist()

    assert decoded() == [[255, 0, 0]]
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert decoded() == [[255, 0, 0]]
    os.utime(save(path, "blue"), (1, 1))
    assert decoded() == [[0, 0, 255]]


@pytest.fixture
def labels_from(tmp_path):
    for name in ("a.png", "sub/b c.png", "e\u0301.png", "=1+1.png"):
        save(tmp_path / "images" / name)

    def read(content=None):
        if content is not None:
            (tmp_path / "labels.csv").write_bytes(content.encode("utf-8", "surrogateescape"))
        return read_labels(tmp_path / "labels.csv", scan(tmp_path / "images"), tmp_path).labels

    return read


@pytest.mark.parametrize(
    "content",
    [
        "path,label\na.png,007\nsub/b c.png,NA\n=1+1.png,\n",
        "\ufeffPath;Label\r\na.png;007\r\n;\r\nsub\\b c.png;NA\r\n",
        'My labels\n\n,label,path\n0,"007",./a.png\n1, NA ,sub/b c.png\n2,007,a.png\n',
        "a.png,007\npath,label\nsub/b c.png,NA\n",
        "path\tlabel\tnote\na.png\t007\tx, y\nsub/b c.png\tNA\n",
    ],
)
def test_label_files_as_people_save_them(content, labels_from):
    assert labels_from(content) == {"a.png": "007", "sub/b c.png": "NA"}


def test_accents_match_however_they_are_stored(labels_from):
    assert list(labels_from("path,label\n\u00e9.png,x").values()) == ["x"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,cat\n", "no header"),
        ('path,label\na.png,"cat\nsub/b c.png,dog\n', "Close the quote"),
        ("path,label\na.png,cat\na.png,dog\n", "line 3.*'dog' here and 'cat' above"),
        ("path,label\na.png,cat\ngone.png,dog\n", "line 3: 'gone.png' is not an image"),
        ("path,label\na.png,cat,tabby\n", "line 2 has more cells"),
        ("path,label\na.png,caf\udce9\n", "CSV UTF-8"),
    ],
)
def test_unclear_label_files_are_refused(content, message, labels_from):
    with pytest.raises(InputError, match=message):
        labels_from(content)


def test_written_cells_stay_text_and_read_back(labels_from, tmp_path):
    rows = [("=1+1.png", "@SUM(A1)"), ("a.png", "-1")]
    write_table(tmp_path / "labels.csv", ("path", "label"), rows)
    written = list(csv.reader((tmp_path / "labels.csv").read_text().splitlines()))
    assert written[1:] == [["'=1+1.png", "'@SUM(A1)"], ["a.png", "-1"]]
    assert labels_from() == dict(rows)


@given(st.text("'=+-@1.a\t"))
def test_protection_is_reversible(cell):
    assert unprotect(protect(cell)) == cell
    assert not protect(cell).startswith(("=", "+", "@", "\t"))
