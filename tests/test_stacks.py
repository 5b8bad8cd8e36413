"""Images with several slices or frames."""

from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image

import fewlabel
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.decode import decode_whole, decoded_or_reason
from fewlabel.data.images.opening import opened
from fewlabel.data.images.preview import Viewer
from fewlabel.data.scan import scan
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.models.bundle import load_bundle, save_bundle

SLICES = np.random.default_rng(0).integers(0, 256, (5, 2, 8, 8)).astype(np.uint16)  # [Z, C, H, W]
GREY = SLICES[:, :1]
BYTES = GREY[:, 0].astype(np.uint8)


def imagej(values, axes, **options):
    return lambda p: tifffile.imwrite(p, values, imagej=True, metadata={"axes": axes}, **options)


def frames(path):
    first, *others = map(Image.fromarray, BYTES)
    first.save(path, save_all=True, append_images=others)


WRITERS = {
    "z.tif": (imagej(GREY[:, 0], "ZYX"), GREY),
    "bytes.tif": (imagej(BYTES, "TYX", truncate=True), GREY),
    "channels.tif": (imagej(SLICES, "ZCYX"), SLICES),
    "a.ome.tif": (
        lambda p: tifffile.imwrite(p, SLICES.swapaxes(0, 1), metadata={"axes": "CZYX"}),
        SLICES,
    ),
    "volume.tif": (
        lambda p: tifffile.imwrite(p, GREY[:, 0], volumetric=True, tile=(16, 16), metadata=None),
        GREY,
    ),
    "pages.tif": (frames, GREY),
    "a.gif": (frames, GREY),
    "a.png": (frames, GREY),
}
Z_STACKS = ("z.tif", "channels.tif", "a.ome.tif", "volume.tif")


@pytest.mark.parametrize("name", WRITERS)
def test_a_z_stack_is_projected_and_other_stacks_need_a_choice(name, tmp_path, capsys):
    write, slices = WRITERS[name]
    write(tmp_path / name)
    for images in (scan(tmp_path), scan(tmp_path, tiling=Tiling(4, 4))):
        bands = measure_bands(images)
        read = decoded_or_reason(
            partial(decode_whole, side=4, bands=bands), next(iter(images.values()))
        )
        assert (bands.stack == "max") == (name in Z_STACKS)
        assert ("--stack first, max" in str(read)) == (name in ("bytes.tif", "pages.tif"))
        assert capsys.readouterr().err.count("maximum of its slices") == (name in Z_STACKS)
    for stack, expected in (("max", slices.max(axis=0)), ("mean", slices.mean(axis=0).round())):
        with opened(tmp_path / name, stack=stack) as raster:
            assert (raster.upright() == np.moveaxis(expected, 0, 2)).all()
    assert measure_bands(scan(tmp_path), stack="max").stack == "max"
    assert capsys.readouterr().err == ""


def test_thumbnails_and_bands_are_no_slices(tmp_path, capsys):
    picture = Image.fromarray(BYTES[0])
    picture.save(tmp_path / "a.tif", save_all=True, append_images=[picture.resize((4, 4))])
    picture.convert("RGB").save(tmp_path / "b.mpo", save_all=True, append_images=[picture])
    imagej(SLICES[0], "CYX")(tmp_path / "c.tif")
    measure_bands(scan(tmp_path))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("stack", "expected"), [("max", 4), ("mean", 3)])
def test_no_data_is_left_out_of_a_projection(stack, expected, tmp_path):
    values = np.float32([np.nan, 2, -9999, 4, np.inf])[:, None, None] + np.zeros((8, 8), "f")
    imagej(values, "ZYX")(tmp_path / "a.tif")
    with opened(tmp_path / "a.tif", stack=stack) as raster:
        assert (raster.upright() == expected).all()


def test_a_model_keeps_its_projection(dinov2, tmp_path):
    frames(tmp_path / "a.tif")
    images = scan(tmp_path)
    first, projected = measure_bands(images), measure_bands(images, stack="max")
    assert not first.suit(projected)
    assert Bands(**projected.model_dump()) == projected
    model = load_bundle(dinov2).for_bands(projected, images).at_size(32)
    bands = model.for_bands(first, images).bands
    preview = np.asarray(Viewer(bands).whole(images["a.tif"], 8))
    assert (preview[..., 0] == BYTES.max(axis=0)).all()


def test_inspect_reads_stacks_as_asked_and_not_as_its_model_does(dinov2, tmp_path, capsys):
    (images := tmp_path / "images").mkdir()
    frames(images / "a.gif")
    found = scan(images)
    model = load_bundle(dinov2).for_bands(measure_bands(found, stack="max"), found)
    save_bundle(model.at_size(32), tmp_path / "model")
    for stack in (None, "first"):
        fewlabel.inspect(images, model=tmp_path / "model", stack=stack)
        assert ("Keeping to the model's --stack max" in capsys.readouterr().err) == (stack is None)
