import os
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from fewlabel.data.cache import decoded as cache
from fewlabel.data.images.decode import decode_centre, decode_whole
from fewlabel.data.images.fingerprints import content_digest
from fewlabel.data.scan import first, in_sample_order, scan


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
    assert list(scan(tmp_path)) == ["a.JPG", "deep/er/é b.png"]


def test_any_first_part_of_a_spread_is_even():
    images = {f"{folder}/{n:04}": None for folder in "abcd" for n in range(1000)}
    counts = Counter(name[0] for name in first(in_sample_order(images, seed=3), 100))
    assert all(23 <= counts[folder] <= 27 for folder in "abcd")


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    for folder, colour in [("one", "red"), ("copy", "red"), ("other", "blue")]:
        save(tmp_path / folder / "a.bmp", colour)
    one, copy, other = (content_digest(scan(tmp_path / name)) for name in ("one", "copy", "other"))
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


def test_the_centre_crop_is_224_of_256(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(256, 300, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    decoded = decode_centre(tmp_path / "a.png", side=224, crop_fraction=224 / 256)
    assert (decoded.pixels == pixels[16:240, 38:262]).all()


def test_images_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    path = save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(path.read_bytes()[:45])

    def decoded():
        skipped = {}
        pixels = cache.decode_once(scan(tmp_path), side=4, skipped=skipped).pixels
        assert list(skipped) == ["cut.png"]
        return pixels[:, 0, 0].tolist()

    assert decoded() == [[255, 0, 0]]
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert decoded() == [[255, 0, 0]]
    os.utime(save(path, "blue"), (1, 1))
    assert decoded() == [[0, 0, 255]]
