"""Image files as phones, microscopes and satellites save them."""

import io
import struct
import threading
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

import fewlabel
from fewlabel import errors
from fewlabel.data.images import opening
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.images.decode import decode_each, decode_whole, decoded_or_reason
from fewlabel.data.images.origins import InMemory
from fewlabel.data.scan import scan

pytestmark = pytest.mark.usefixtures("five_folds")
RANDOM = np.random.default_rng(0)
# Four flat quarters, which survive any compression and show every turn and mirror.
QUARTERS = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 220]]], np.uint8)
SCENE = QUARTERS.repeat(16, axis=0).repeat(24, axis=1)
CUBE = RANDOM.integers(100, 9000, (16, 16, 5)).astype(np.uint16)


def quarters(path, bands=PICTURES):
    pixels = decode_whole(path, side=16, bands=bands).pixels
    return pixels[4::8, 4::8].astype(int)


def stored_values(path, bands):
    """A 16 px image's decoded pixels, back on the scale of its file."""
    (span,) = bands.ranges.values()
    share = decode_whole(path, side=16, bands=bands).pixels / 65535
    return np.array(span.low) + share * np.subtract(span.high, span.low)


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "Bmp", "gif", "TIFF", "avif", "heic"])
def test_every_format_is_read(suffix, tmp_path):
    if suffix == "heic":
        pillow_heif.from_pillow(Image.fromarray(SCENE)).save(tmp_path / "a.heic")
    else:
        Image.fromarray(SCENE).save(tmp_path / f"a.{suffix}")
    (path,) = scan(tmp_path).values()
    assert np.abs(quarters(path) - QUARTERS).max() < 8


def test_the_extra_for_heic_is_named(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.fromarray(SCENE)).save(tmp_path / "a.heic")
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    opening._heic_format.cache_clear()
    assert "pip install pillow-heif" in decoded_or_reason(quarters, tmp_path / "a.heic")


def test_content_counts_and_not_the_extension(tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "a.jpg", format="PNG")
    assert (quarters(tmp_path / "a.jpg") == QUARTERS).all()


STORED = {  # how a camera stores the upright scene, for each EXIF orientation
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_turned_upright(orientation, tmp_path):
    stored, exif = np.ascontiguousarray(STORED[orientation](SCENE)), Image.Exif()
    exif[0x0112] = orientation
    for name in ("a.jpg", "b.tif", "c.webp", "d.png"):
        Image.fromarray(stored).save(tmp_path / name, exif=exif)
    tag = (274, "H", 1, orientation, True)
    tifffile.imwrite(tmp_path / "e.tif", stored * np.uint16(257), extratags=[tag])
    for name, path in scan(tmp_path).items():
        assert np.abs(quarters(path) - QUARTERS).max() < 8, name
        assert decode_whole(path, side=4).shape == (32, 48), name


def test_a_large_photo_is_never_decoded_whole(tmp_path, monkeypatch):
    Image.fromarray(SCENE).resize((2400, 1600)).save(tmp_path / "a.jpg")
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda i, *a: sizes.append(i.size) or resize(i, *a))
    assert decode_whole(tmp_path / "a.jpg", side=150).shape == (1600, 2400)
    assert sizes == [(300, 200)]


def planar(cube):
    return np.ascontiguousarray(np.moveaxis(cube, 2, 0))


WRITERS = {
    "interleaved.tif": lambda p: tifffile.imwrite(
        p, CUBE, photometric="minisblack", planarconfig="contig", metadata=None
    ),
    "planar.tif": lambda p: tifffile.imwrite(
        p, planar(CUBE), photometric="minisblack", planarconfig="separate", compression="lzw"
    ),
    "big-endian-tiles.tif": lambda p: tifffile.imwrite(
        p, CUBE, photometric="minisblack", planarconfig="contig", tile=(16, 16), byteorder=">"
    ),
    "saved-as-it-was.tif": lambda p: tifffile.imwrite(p, CUBE),
    "saved-bands-first.tif": lambda p: tifffile.imwrite(p, planar(CUBE)),
    "imagej.tif": lambda p: tifffile.imwrite(
        p, np.stack([planar(CUBE), planar(CUBE) // 2]), imagej=True, metadata={"axes": "ZCYX"}
    ),
    "stack.ome.tif": lambda p: tifffile.imwrite(
        p, np.stack([planar(CUBE), planar(CUBE) // 2], axis=1), metadata={"axes": "CZYX"}
    ),
    "batch-of-one.tif": lambda p: tifffile.imwrite(p, CUBE[None]),
    "named-axes.tif": lambda p: tifffile.imwrite(p, CUBE, metadata={"axes": "YXC"}),
    "large-imagej.tif": lambda p: tifffile.imwrite(p, planar(CUBE), imagej=True, truncate=True),
    "last.npy": lambda p: np.save(p, CUBE),
    "first.npy": lambda p: np.save(p, planar(CUBE).astype(np.float64)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_band_keeps_its_values(name, tmp_path):
    WRITERS[name](tmp_path / name)
    bands = measure_bands(scan(tmp_path / name))
    assert np.abs(stored_values(tmp_path / name, bands) - CUBE).max() < 0.2
    picked = measure_bands(scan(tmp_path), [5, 2])
    assert np.abs(stored_values(tmp_path / name, picked) - CUBE[..., [4, 1]]).max() < 0.2


def test_deep_png_keeps_its_low_bits(tmp_path):
    colour = np.ascontiguousarray(CUBE[..., :3] // 64)  # all under 256
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(colour))
    values = stored_values(tmp_path / "a.png", measure_bands(scan(tmp_path)))
    assert np.abs(values - colour).max() < 0.01


def test_the_scale_is_the_collections_and_a_freak_does_not_set_it(tmp_path):
    for number in range(40):
        level = 1e9 if number == 39 else 1000 + 10 * number
        np.save(tmp_path / f"{number:02}.npy", np.full((4, 4), level))
    images = scan(tmp_path)
    bands = measure_bands(images)
    levels = [decode_whole(path, side=2, bands=bands).pixels.mean() for path in images.values()]
    assert np.diff(levels[:39]) == pytest.approx(levels[1], abs=1) and levels[1] > 100
    assert measure_bands(dict(reversed(images.items()))) == bands


@pytest.mark.parametrize("mark", [np.nan, np.inf, -3.4e38, -9999, 7777])
def test_no_data_does_no_harm(mark, tmp_path):
    cube = RANDOM.uniform(0.1, 0.4, (16, 16, 2)).astype(np.float32)
    holed = cube.copy()
    holed[:8] = mark
    declared = [(42113, "s", 0, "7777", True)] * (mark == 7777)
    for name, values in (("holed", holed), ("empty", np.full_like(cube, mark))):
        tifffile.imwrite(
            tmp_path / f"{name}.tif",
            values,
            photometric="minisblack",
            planarconfig="contig",
            extratags=declared,
        )
    bands = measure_bands(scan(tmp_path))
    values = stored_values(tmp_path / "holed.tif", bands)
    assert np.abs(values[8:] - cube[8:]).max() < 1e-4
    assert np.abs(values[:8] - cube[8:].mean(axis=(0, 1))).max() < 0.01


def test_a_fourth_band_is_data_unless_it_looks_like_transparency(tmp_path):
    infrared = RANDOM.integers(20, 200, (*SCENE.shape[:2], 1), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", np.concatenate([SCENE, infrared], axis=2))
    assert measure_bands(scan(tmp_path)).channels == 4
    assert (quarters(tmp_path / "a.tif") == QUARTERS).all()  # for a model of pictures
    alpha = np.where(np.arange(48) < 24, 255, 0).astype(np.uint8)[:, None] + 0 * infrared
    tifffile.imwrite(tmp_path / "a.tif", np.concatenate([SCENE, alpha], axis=2))
    assert measure_bands(scan(tmp_path)) == PICTURES
    expected = np.where(np.arange(2)[:, None], 255, QUARTERS)
    assert (quarters(tmp_path / "a.tif") == expected).all()


@pytest.mark.parametrize("suffix", ["gif", "webp"])
def test_an_animation_is_read_as_its_first_frame(suffix, tmp_path):
    first, second = Image.fromarray(SCENE), Image.fromarray(255 - SCENE)
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second], lossless=True)
    assert (quarters(tmp_path / f"a.{suffix}") == QUARTERS).all()


def test_a_mixed_folder_is_read_and_its_odd_ones_named(tmp_path):
    for name, size in (("a.jpg", (48, 32)), ("b.png", (3000, 2)), ("c.png", (1, 1))):
        Image.fromarray(SCENE).resize(size).save(tmp_path / name)
    Image.fromarray(SCENE[..., 0] * np.uint16(16)).save(tmp_path / "twelve bits.png")
    np.save(tmp_path / "cube.npy", CUBE)
    np.save(tmp_path / "labels.npy", np.arange(5))
    np.save(tmp_path / "pickled.npy", np.array([[None] * 2] * 2))
    images, skipped = scan(tmp_path), {}
    bands = measure_bands(images)
    read = dict(decode_each(images, lambda path: quarters(path, bands), skipped))
    assert list(skipped) == ["cube.npy", "labels.npy", "pickled.npy"]
    assert "5 bands" in skipped["cube.npy"]
    assert np.abs(read["a.jpg"] - QUARTERS).max() < 8
    assert read["twelve bits.png"][..., 0].tolist() == [[227, 0], [0, 255]]


def png_claiming(side):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" * 99))


def npy_claiming(*shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def tiff_claiming(side):
    file = io.BytesIO()
    tifffile.imwrite(file, CUBE[..., 0], metadata=None)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for name in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[name].overwrite(side)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    "content",
    [
        png_claiming(20_000),
        png_claiming(900_000),
        tiff_claiming(60_000),
        npy_claiming(9000, 9000, 13),
        npy_claiming(8, 8, 2000),
    ],
    ids=range(5),
)
def test_what_is_too_large_is_refused_by_its_header(content, tmp_path):
    (tmp_path / "a.png").write_bytes(content)
    assert "limit" in decoded_or_reason(quarters, tmp_path / "a.png")


def write_two_classes(folder, make, *, count):
    for label in "ab":
        (folder / label).mkdir(parents=True)
        for number in range(count):
            options = {"photometric": "minisblack", "planarconfig": "contig"}
            image = make(label == "b")
            tifffile.imwrite(
                folder / label / f"{number}.tif", image, **(options if image.ndim == 3 else {})
            )
    return folder


def test_classes_that_differ_only_above_255_stay_separable(tmp_path, dinov2, capsys):
    def make(bright):
        return RANDOM.normal(30_000 + 60 * bright, 20, (16, 16)).astype(np.uint16)

    train, test = (write_two_classes(tmp_path / n, make, count=8) for n in ("train", "test"))
    result = fewlabel.fit(train, train, tmp_path / "run", test=test, steps=0, init=dinov2)
    assert result.test.accuracy == 1
    # One image by itself, and so one class: the scale must come from the model.
    for label in "ab":
        assert fewlabel.predict(tmp_path / "run", test / label / "0.tif").labels == [label]
    assert "Warning" not in capsys.readouterr().err
    for other_scale in (make(True) * 2, make(True) / 65535):
        with pytest.raises(fewlabel.InputError, match="learnt from other values"):
            fewlabel.predict(tmp_path / "run", other_scale)


@pytest.mark.parametrize("start", ["public", "none"])
def test_a_class_that_only_band_five_shows_is_learnt(start, cli, tmp_path, dinov2):
    def make(marked):
        cube = RANDOM.normal(1, 0.1, (16, 16, 7)) * [9000, 8000, 50, 4000, 300, 20_000, 700]
        cube[..., 4] += 150 * marked
        return cube.astype(np.uint16)

    train, test = (write_two_classes(tmp_path / n, make, count=12) for n in ("train", "test"))
    init = dinov2 if start == "public" else start
    fit = ["fit", train, "--labels", train, "--test", test, "--init", init, "--steps", 5, "--json"]
    outcome = cli(*fit, "--out", tmp_path / "all")
    assert outcome.json["test"]["accuracy"] == 1
    assert "all 7 bands" in outcome.err
    assert ("Adapting the first layer" in outcome.err) == (start == "public")
    assert fewlabel.predict(tmp_path / "all", test).labels == [*"a" * 12, *"b" * 12]
    assert cli(*fit, "--out", tmp_path / "rgb", "--bands", 4, 3, 2).json["test"]["accuracy"] < 0.8
    again = fewlabel.fit(train, train, tmp_path / "again", init=tmp_path / "rgb", steps=0)
    assert (
        fewlabel.predict(again.model, test).labels
        == fewlabel.predict(tmp_path / "rgb", test).labels
    )
    assert "these images have 7" in cli(*fit, "--out", tmp_path / "no", "--bands", "1,8").err


@pytest.mark.parametrize("method", ["nnclr", "mae"])
def test_bands_are_streamed_and_scored_too(method, tmp_path, monkeypatch, dinov2):
    train = write_two_classes(tmp_path / "train", lambda b: CUBE + np.uint16(4000 * b), count=4)
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "0")
    assert fewlabel.pretrain(train, tmp_path / "run", steps=2, init=dinov2, method=method).loss > 0
    scored = fewlabel.evaluate(
        tmp_path / "run", train, train, protocol="linear", epochs=20, passes=1
    )
    assert scored.results[0].accuracy == 1
    with pytest.raises(fewlabel.InputError, match="reads 5 bands"):
        fewlabel.embed(tmp_path / "run", train, bands=[1, 2])


def test_timm_weights_are_adapted_too(tmp_path):
    import torch

    from fewlabel.models.architectures import named_spec, with_channels

    spec = named_spec("resnet10t", image_size=32)
    encoder, colours = spec.build().eval(), torch.randn(2, 3, 32, 32)
    _, wide = with_channels(spec, encoder, 6)
    torch.testing.assert_close(wide.eval()(colours.repeat_interleave(2, dim=1)), encoder(colours))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_the_quick_path_for_tiles_gives_pillows_pixels(mode, subsampling, tmp_path):
    path, noise = tmp_path / "a.jpg", RANDOM.integers(256, size=(33, 33, 3), dtype=np.uint8)
    Image.fromarray(noise).convert(mode).save(path, subsampling=subsampling)
    assert opening._is_plain_tile(path.read_bytes()) == (mode == "RGB")
    assert (decode_whole(path, side=33).pixels == np.asarray(Image.open(path).convert("RGB"))).all()
    path.write_bytes(path.read_bytes()[:-99])
    assert "truncated" in decoded_or_reason(quarters, path)


def test_the_sample_meets_kinds_of_file_that_alternate():
    images = scan(InMemory([np.full((2, 2), 1000 + 3000 * (n % 2), np.uint16) for n in range(512)]))
    names = {f"{int(name):03}": origin for name, origin in images.items()}
    assert measure_bands(names).ranges["integer"].high == (4000,) * 3


def test_the_next_batch_is_decoded_while_this_one_is_in_use(monkeypatch):
    monkeypatch.setattr("fewlabel.data.images.decode.THREADS", 1)
    decoded = threading.Semaphore(0)
    stream = decode_each({str(n): n for n in range(500)}, lambda _: decoded.release(), {}, 96)
    assert len([next(stream) for _ in range(96)]) == 96
    assert all(decoded.acquire(timeout=10) for _ in range(2 * 96))
