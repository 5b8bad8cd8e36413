"""What files say of their images, bands, units and pixel size, and the area that they show."""

import json
import uuid
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter
from test_dicom import write as write_dicom
from test_scenes import NOISE, write_scene, write_shapes

import fewlabel
from fewlabel.data.images.band_statistics import measure_bands, require_same_measure
from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.data.images.copies import exact_copies
from fewlabel.data.images.decode import decode_whole, decoded_or_reason
from fewlabel.data.images.opening import opened
from fewlabel.data.images.origins import InMemory
from fewlabel.data.labels.labelled import read_labels
from fewlabel.data.scan import scan
from fewlabel.data.scenes.areas import areas
from fewlabel.data.scenes.grid import by_grid, empty_windows, tiling_of
from fewlabel.data.scenes.placement import placement_of
from fewlabel.data.scenes.tiling import NewTiling, Tiling
from fewlabel.errors import InputError
from fewlabel.exporting.maps.answers import Cell, SceneAnswers
from fewlabel.exporting.maps.to_geojson import write_geojson
from fewlabel.options.shared import TileOptions

pytestmark = [
    pytest.mark.xdist_group("measures"),
    pytest.mark.filterwarnings("ignore:Use `@` matmul"),
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]
CUBE = np.random.default_rng(0).integers(1000, 9000, (16, 16, 4)).astype(np.uint16)
PINK = (200, 110, 170)


def geotiff(file, values, metres=10, **notes):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_scene(file, values, transform=rasterio.Affine(metres, 0, 500_000, 0, -metres, 5_000_000))
    with rasterio.open(file, "r+") as dataset:
        for name, value in notes.items():
            setattr(dataset, name, value)
    return file


def slide(file, values, about="AppMag = 20|MPP = 0.5", **options):
    about = f"Aperio Image Library\n|{about}" if about else None
    with tifffile.TiffWriter(file) as tiff:
        for number, level in enumerate((values, np.asarray(Image.fromarray(values).reduce(4)))):
            kind = {} if about else {"subfiletype": number}
            tiff.write(
                level,
                tile=(16, 16),
                description=about,
                compression="zlib",
                metadata=None,
                **kind,
                **options,
            )
    return file


def cut(source, tile):
    return scan(source, tiling=NewTiling(tile, tile))


def as_window(file):
    (window,) = scan(file, tiling=Tiling(16, 16), cut_small=True).values()
    return window


def seen(origin, bands=PICTURES, side=16):
    return decode_whole(origin, side=side, bands=bands).pixels.astype(int)


def stored(origin, **reading):
    with opened(origin, **reading) as image:
        return image.upright() if hasattr(image, "upright") else np.asarray(image)


def ome_set(folder, images, *, axis, with_root=True, one_description=False):
    """`images` lists each image's files, which have a place on `axis` each, and two channels."""
    urns = {name: uuid.uuid4().urn for files in images for name in files}
    body = "".join(
        f'<Image ID="Image:{n}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="16" SizeY="16" '
        f'SizeC="2" Size{axis}="{len(files)}" Size{"ZT".replace(axis, "")}="1">'
        + "".join(
            f'<TiffData First{axis}="{at}" IFD="0" PlaneCount="2">'
            f'<UUID FileName="{name}">{urns[name]}</UUID></TiffData>'
            for at, name in enumerate(files)
        )
        + "</Pixels></Image>"
        for n, files in enumerate(images)
    )
    for number, (name, urn) in enumerate(urns.items()):
        link = f'<BinaryOnly MetadataFile="{next(iter(urns))}"/>'
        root = f'UUID="{urn}"' * with_root
        inside = link if number and one_description else body
        xml = f'<?xml version="1.0"?><OME xmlns="ome" {root}>{inside}</OME>'
        planes = np.moveaxis(CUBE[..., :2], 2, 0) + number
        tifffile.imwrite(folder / name, planes, description=xml, metadata=None)


@pytest.mark.parametrize("options", [{}, {"with_root": False}, {"one_description": True}])
@pytest.mark.parametrize("layout", [["a", "b", "c"], ["abc"]], ids=["positions", "times"])
def test_each_file_of_an_ome_set_gives_its_own_pixels(tmp_path, layout, options):
    ome_set(tmp_path, [[f"{n}.ome.tif" for n in files] for files in layout], axis="T", **options)
    images = scan(tmp_path)
    assert list(images) == ["a.ome.tif", "b.ome.tif", "c.ome.tif"]
    for number, origin in enumerate(images.values()):
        assert (stored(origin, stack="auto") == CUBE[..., :2] + number).all()
        assert (stored(as_window(origin)) == CUBE[..., :2] + number).all()


@pytest.mark.parametrize(("name", "metadata"), [("a.ome.tif", {}), ("a.tif", {}), ("a.tif", None)])
def test_a_thumbnail_before_the_scan_is_passed_over(tmp_path, name, metadata):
    with tifffile.TiffWriter(tmp_path / name) as tiff:
        for values in (NOISE[:48:4, ::4], NOISE[:48]):
            tiff.write(values, photometric="rgb", metadata=metadata)
    assert (stored(scan(tmp_path)[name], stack="auto") == NOISE[:48]).all()
    windows = list(cut(tmp_path, 24).values())
    assert len(windows) == 6 and (seen(windows[-1], side=24) == NOISE[24:48, 48:]).all()


def test_pages_of_several_sizes_need_a_choice(tmp_path):
    first, second = Image.fromarray(NOISE[:10, :10]), Image.fromarray(NOISE[:20, :20])
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    assert "--stack first" in decoded_or_reason(seen, tmp_path / "a.tif")
    assert (stored(tmp_path / "a.tif", stack="first") == NOISE[:10, :10]).all()


def test_each_series_of_a_file_is_an_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(NOISE, metadata={"Name": "label image"})
        for number in range(3):
            tiff.write(np.moveaxis(CUBE[..., :2], 2, 0) + number, metadata={"axes": "CYX"})
    images = scan(tmp_path)
    assert list(images) == [f"a.ome.tif#series={n}" for n in range(3)] and not exact_copies(images)
    for number, origin in enumerate(images.values()):
        assert (stored(origin) == CUBE[..., :2] + number).all()
    assert (
        stored(cut(tmp_path, 8)["a.ome.tif#series=2#x=8,y=0,size=8"]) == CUBE[:8, 8:, :2] + 2
    ).all()
    assert "holds 3 images" in decoded_or_reason(stored, tmp_path / "a.ome.tif")
    (tmp_path / "l.csv").write_text("path,label\na.ome.tif#series=1,x\n")
    assert read_labels(tmp_path / "l.csv", images, tmp_path).labels == {"a.ome.tif#series=1": "x"}


def ome_pyramid(file, values, axes, **options):
    metadata = {"axes": axes, "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
    small = values[::4, ::4] if axes == "YXS" else values[..., ::4, ::4]
    with tifffile.TiffWriter(file) as tiff:
        tiff.write(values, subifds=1, tile=(16, 16), metadata=metadata, **options)
        tiff.write(small, subfiletype=1, tile=(16, 16), **options)
    return file


def test_an_ome_pyramid_is_read_in_parts_with_its_channels_slices_and_scale(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(1, 999, (3, 2, 72, 100)).astype(np.uint16)
    file = ome_pyramid(tmp_path / "a.ome.tif", values, "ZCYX", compression="zlib")
    monkeypatch.setattr("fewlabel.data.images.kinds.MOST_PIXELS", 1000)
    expected, images = np.moveaxis(values.max(axis=0), 0, 2), cut(file, 24)
    assert (
        stored(images["a.ome.tif#x=76,y=24,size=24"], stack="auto") == expected[24:48, 76:]
    ).all()
    assert sum(areas(images)) == pytest.approx(72 * 100 * 0.25e-6**2, abs=1e-15)
    coarse = scan(file, tiling=Tiling(8, 8, pixel_metres=1e-6))["a.ome.tif#x=32,y=0,size=32"]
    assert (stored(coarse, stack="auto") == expected[:32:4, 32:64:4]).all()


def test_an_ome_pyramid_in_colour_is_a_slide(tmp_path):
    values = np.full((64, 128, 3), 240, np.uint8)
    values[:, 64:] = PINK
    images = cut(ome_pyramid(tmp_path / "a.ome.tif", values, "YXS", compression="jpeg"), 64)
    assert tiling_of(images).magnification == 40 and empty_windows(images) == 1
    assert np.abs(seen(images["a.ome.tif#x=64,y=0,size=64"]) - PINK).max() < 4


@pytest.mark.parametrize("picked", [(), (3, 1)])
@pytest.mark.parametrize("values", [CUBE, CUBE[..., :3], (CUBE[..., :3] // 40).astype(np.uint8)])
def test_bands_are_matched_by_name(tmp_path, values, picked):
    names = ["B02", "B03", "B04", "B08"][: values.shape[2]]
    own = geotiff(tmp_path / "own.tif", values, descriptions=names)
    bands = measure_bands(scan(own), picked)
    spelt = [name.replace("B0", "b") for name in reversed(names)]
    turned = geotiff(tmp_path / "turned.tif", values[..., ::-1], descriptions=spelt)
    for origin in (turned, as_window(turned), geotiff(tmp_path / "unnamed.tif", values)):
        assert (seen(origin, bands) == seen(own, bands)).all()
    other = geotiff(tmp_path / "other.tif", values, descriptions=["B11", *names[1:]])
    assert "named b11, b3" in decoded_or_reason(lambda origin: seen(origin, bands), other)


def test_a_microscopes_channels_are_matched_by_name_unless_each_file_has_its_own(tmp_path):
    def write(name, order, names):
        metadata = {"axes": "CYX", "Channel": {"Name": names}}
        tifffile.imwrite(tmp_path / name, np.moveaxis(CUBE[..., order], 2, 0), metadata=metadata)
        return tmp_path / name

    one, other = (
        write("a.ome.tif", [0, 1], ["DAPI", "GFP"]),
        write("b.ome.tif", [1, 0], ["GFP", "DAPI"]),
    )
    bands = measure_bands(scan(tmp_path))
    assert (seen(one, bands) == seen(other, bands)).all()
    write("b.ome.tif", [0, 1], ["May", "June"])
    assert measure_bands(scan(tmp_path)).names is None


def test_colours_are_put_in_order_by_their_roles(tmp_path):
    colours, roles = NOISE[:16, :16], [rasterio.enums.ColorInterp(n) for n in (5, 4, 3, 0)]
    for notes in ({"colorinterp": roles[:3]}, {"descriptions": ["Blue", "Green", "Red"]}):
        file = geotiff(tmp_path / "a.tif", colours[..., ::-1], **notes)
        assert (seen(file) == colours).all() and (seen(as_window(file)) == colours).all()
        assert (seen(file, Bands()) == colours[..., ::-1]).all()  # as an earlier model reads it
    own = geotiff(tmp_path / "a.tif", CUBE, colorinterp=roles)
    other = geotiff(
        tmp_path / "b.tif", CUBE[..., [2, 1, 0, 3]], colorinterp=[*roles[2::-1], roles[3]]
    )
    bands = measure_bands(scan(own))
    assert (seen(other, bands) == seen(own, bands)).all()


def test_scale_offset_and_units_are_applied_except_for_an_earlier_model(tmp_path):
    own = geotiff(tmp_path / "own.tif", CUBE, units=["metre"] * 4)
    bands, notes = measure_bands(scan(own)), {"scales": [0.5] * 4, "offsets": [-1000] * 4}
    shifted = geotiff(tmp_path / "a.tif", (CUBE + 1000) * 2, units=["m"] * 4, **notes)
    beside = geotiff(tmp_path / "b.tif", CUBE * 2)
    scales = "".join(
        f'<PAMRasterBand band="{n}"><Scale>0.5</Scale></PAMRasterBand>' for n in "1234"
    )
    Path(f"{beside}.aux.xml").write_text(f"<PAMDataset>{scales}</PAMDataset>")
    for origin in (shifted, as_window(shifted), beside, as_window(beside)):
        assert np.abs(seen(origin, bands) - seen(own, bands)).max() <= 1
    earlier = Bands(**bands.model_dump(include={"count", "wide", "ranges", "mean", "std"}))
    assert (
        seen(shifted, earlier) == seen(geotiff(tmp_path / "c.tif", (CUBE + 1000) * 2), earlier)
    ).all()
    feet = geotiff(tmp_path / "feet.tif", CUBE, units=["feet"] * 4)
    assert "values are in ft" in decoded_or_reason(lambda origin: seen(origin, bands), feet)


def test_values_on_another_scale_are_refused_and_rare_ones_are_not():
    def check(values, bands):
        require_same_measure(scan(InMemory([values])), bands, of_size=True)

    bands, hot = measure_bands(scan(InMemory([CUBE]))), CUBE.copy()
    hot[:4] = 60_000
    for fine in (hot, CUBE // 9, CUBE.astype(np.float32)):
        check(fine, bands)
    check(CUBE[..., 0] * 7, PICTURES)
    for values, model in ((CUBE * 7, bands), (CUBE / 10_000, bands), (CUBE[..., 0] // 3, PICTURES)):
        with pytest.raises(InputError, match="learnt from other values"):
            check(values, model)


def test_a_ct_collection_has_one_scale_and_padding_is_no_tissue(tmp_path):
    units = np.tile(np.int16([-1000, -1000, 40, 70]).repeat(4), (16, 1))
    for name, centre, width, intercept, pad in (
        ("a", 40, 80, 0, -1000),
        ("b", 50, 400, -1024, 3000),
        ("c", 0, 300, 0, -3024),
    ):
        values = units - np.int16(intercept)
        values[:, :4] = pad
        fields = {"WindowCenter": centre, "WindowWidth": width, "RescaleIntercept": intercept}
        header = write_dicom(tmp_path / name, values, bits=16, Modality="CT", **fields)
        if name == "b":
            header.add_new("PixelPaddingValue", "SS", pad)
            header.save_as(tmp_path / name, enforce_file_format=True)
    bands = measure_bands(images := scan(tmp_path))
    assert (bands.ranges["float"].low[0], bands.ranges["float"].high[0]) == (-150, 250)
    for origin in images.values():
        row = seen(origin, bands)[0, 1::4, 0] / 65535
        assert row == pytest.approx([0, 0, 190 / 400, 220 / 400], abs=1e-4)
    assert seen(tmp_path / "a", Bands())[0, 9, 0] == 129  # an earlier model keeps each window


def test_an_mr_images_own_window_makes_it_comparable(tmp_path):
    for name, gain in (("a", 1), ("b", 3)):
        window = {"WindowCenter": 500 * gain, "WindowWidth": 1000 * gain}
        write_dicom(tmp_path / name, CUBE[..., 0] // 9 * gain, Modality="MR", **window)
    bands = measure_bands(scan(tmp_path))
    assert np.abs(seen(tmp_path / "a", bands) - seen(tmp_path / "b", bands)).max() <= 1


def ground(seed, kind, enlarged=1):
    grey = gaussian_filter(np.random.default_rng(seed).normal(size=(32, 32)), 1)
    grey = (60 + 120 * (kind == "sand") + 15 * grey / grey.std()).clip(1, 254).astype(np.uint8)
    return np.dstack([grey, grey, grey // 2]).repeat(enlarged, axis=0).repeat(enlarged, axis=1)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, dinov2):
    """A run on windows of 16 px at 0.3 m."""
    root = tmp_path_factory.mktemp("ground")
    for seed in range(12):
        kind = ("sand", "tree")[seed % 2]
        geotiff(root / "im" / kind / f"{seed}.tif", ground(seed, kind), 0.3)
    options = {"init": dinov2, "steps": 0, "image_size": 16, "report": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewlabel.classify.folds.HELD_OUT_ENOUGH", 1)
        fewlabel.fit(root / "im", root / "im", root / "run", tile=16, **options)
    return root / "run"


def test_a_scene_is_read_at_the_models_ground_resolution(fitted, tmp_path):
    same = fewlabel.predict(fitted, geotiff(tmp_path / "a.tif", ground(99, "tree"), 0.3))
    fine = fewlabel.predict(fitted, geotiff(tmp_path / "b.tif", ground(99, "tree", 3), 0.1))
    assert fine.paths[-1] == "b.tif#x=48,y=48,size=48" and fine.labels == same.labels
    assert fine.confidences == pytest.approx(same.confidences, abs=1e-4)
    with pytest.raises(InputError, match="lacks the detail"):
        fewlabel.predict(fitted, geotiff(tmp_path / "c.tif", ground(99, "tree"), 10))
    earlier = TileOptions().tiling(Tiling(16, 16))
    assert len(scan(tmp_path, tiling=earlier)) == 4 + 36 + 4


def test_a_model_of_separate_tiles_names_the_window_that_covers_as_much(tmp_path):
    bands = measure_bands(scan(geotiff(tmp_path / "a.tif", ground(0, "tree"), 0.3)))
    fine = geotiff(tmp_path / "b.tif", ground(0, "tree", 6), 0.1)
    for images in (scan(fine), cut(fine, 32), scan(tmp_path)):
        with pytest.raises(InputError, match="--tile 96"):
            require_same_measure(images, bands, of_size=True)
    require_same_measure(cut(fine, 96), bands, of_size=True)


def test_an_unfamiliar_window_gets_no_confident_answer_and_is_marked_on_maps(fitted, tmp_path):
    values = ground(99, "sand")
    values[:16, :16] = (255, 0, 255)
    scene = geotiff(tmp_path / "im" / "a.tif", values, 0.3)
    found = fewlabel.predict(fitted, scene, map=tmp_path / "m.tif")
    with rasterio.open(tmp_path / "m.tif") as dataset:
        assert dataset.read(2)[::16, ::16].ravel().tolist() == found.unfamiliar
        assert dataset.colormap(1)[1] != dataset.colormap(1)[2]
    assert found.unfamiliar[0] and found.labels[0]
    assert fewlabel.predict(fitted, scene, min_confidence=0.01).labels[0] == ""
    with pytest.raises(InputError, match="a file outside it"):
        fewlabel.predict(fitted, scene.parent, map=scene.with_name("m.tif"))


def test_slides_of_one_power_are_matched_by_their_microns(tmp_path):
    values = np.full((128, 128, 3), PINK, np.uint8)
    slide(tmp_path / "a.svs", values, "AppMag = 20|MPP = 0.5")
    slide(tmp_path / "b.svs", values, "AppMag = 20|MPP = 0.235")
    slide(tmp_path / "c.svs", values, "AppMag = 40|MPP = 0.2527")
    own = tiling_of(images := cut(tmp_path, 32))
    assert [grid.across.size for grid in by_grid(images)] == [32, 68, 64]
    halved = scan(tmp_path / "b.svs", tiling=TileOptions(tile=16, magnification=10).tiling(own))
    assert [grid.across.size for grid in by_grid(halved)] == [68]


@pytest.mark.parametrize("tissue", ["cells", "pale"])
def test_sparse_or_pale_tissue_is_kept_and_noisy_glass_is_not(tmp_path, tissue):
    values = np.random.default_rng(0).normal(238, 4, (128, 512, 3)).clip(0, 255).astype(np.uint8)
    for left in (128, 256):
        if tissue == "cells":
            values[50:58, left + 70 : left + 78] = PINK
        else:
            values[:, left : left + 128] = (236, 224, 232)
    found = cut(slide(tmp_path / "a.svs", values), 128)
    assert [window.x for window in found.values()] == [128, 256]


def test_a_speck_beside_a_section_is_dust(tmp_path):
    values = np.full((128, 1280, 3), PINK, np.uint8)
    values[:, :256] = 240
    values[48:56, 48:52] = values[48:56, 200:208] = 90
    assert next(iter(cut(slide(tmp_path / "a.svs", values), 128).values())).x > 0


def test_statistics_beside_a_slide_and_its_dots_per_inch_change_nothing(tmp_path):
    values = np.full((64, 128, 3), 240, np.uint8)
    values[:, 64:] = PINK
    file = slide(tmp_path / "a.tif", values, None, resolution=(72, 72))
    Path(f"{file}.aux.xml").write_text('<PAMDataset><PAMRasterBand band="1"/></PAMDataset>')
    assert areas(cut(file, 64)) == [64 * 64]


@pytest.mark.parametrize(("name", "blank"), [("a.tif", 0), ("a.tif", 255), ("a.png", 0)])
def test_an_undeclared_border_is_skipped_but_not_a_lake_or_a_night_sky(tmp_path, name, blank):
    def kept(values):
        file = tmp_path / name
        geotiff(file, values) if name == "a.tif" else Image.fromarray(values).save(file)
        return len(cut(file, 8))

    values = NOISE[:40, :48].copy()
    values[:, :8] = values[16:24, 24:32] = blank
    assert kept(values) == 25
    values[:] = blank
    values[4::8, 4::8] = 99
    assert kept(values) == 30


def test_a_world_file_in_capitals_places_its_scene(tmp_path):
    tifffile.imwrite(tmp_path / "A.TIF", NOISE)
    (tmp_path / "A.TFW").write_text("2\n0\n0\n-2\n1001\n4999\n")
    (grid,) = by_grid(cut(tmp_path, 24))
    assert placement_of(grid.scene).transform == rasterio.Affine(2, 0, 1000, 0, -2, 5000)


def drawn(images, file):
    ((grid, windows),) = by_grid(images).items()
    cells = [Cell(name, window, "a", 1.0, False) for name, window in windows.items()]
    write_geojson(file, SceneAnswers(grid, cells, {"a": (0, 0, 0)}))
    return [feature["geometry"] for feature in json.loads(file.read_text())["features"]]


@pytest.mark.parametrize(
    ("crs", "transform", "metres"),
    [
        ("EPSG:4326", rasterio.Affine(0.01, 0, 179.635, 0, -0.01, 0.12), 1109.5),
        ("EPSG:32660", rasterio.Affine(1000, 0, 797_500, 0, -1000, 12_000), 999),
        ("EPSG:3857", rasterio.Affine(1000, 0, 20_001_000, 0, -1000, 12_000), 996.6),
    ],
)
def test_a_scene_may_cross_the_antimeridian(tmp_path, crs, transform, metres):
    scene = write_scene(tmp_path / "a.tif", NOISE[:24], crs=crs, transform=transform)
    images = cut(scene, 24)
    assert areas(images) == pytest.approx([(24 * metres) ** 2] * 3, rel=0.01)
    points = ({"label": "west"}, "Point", [179.75, 0]), ({"label": "east"}, "Point", [-179.75, 0])
    labels = read_labels(write_shapes(tmp_path / "p.geojson", *points), images, scene).labels
    assert labels == {"a.tif#x=0,y=0,size=24": "west", "a.tif#x=48,y=0,size=24": "east"}
    west, across, east = (each["coordinates"] for each in drawn(images, tmp_path / "m.geojson"))
    for (ring,), side in zip((west, *across, east), (1, 1, -1, -1), strict=True):
        assert all(179.6 < side * longitude <= 180 for longitude, _ in ring)


def test_a_window_in_degrees_is_smaller_towards_the_pole(tmp_path):
    degrees = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -1, 65)}
    sizes = areas(cut(write_scene(tmp_path / "a.tif", NOISE[:, :10], **degrees), 10))
    assert sizes[0] / sizes[-1] == pytest.approx(0.5 / np.cos(np.radians(20)), rel=0.02)


def test_a_map_for_qupath_counts_from_the_slides_bounds(tmp_path):
    images = cut(slide(tmp_path / "a.svs", np.full((64, 64, 3), PINK, np.uint8)), 64)
    (grid,) = by_grid(images)
    object.__setattr__(grid.scene, "bounds_origin", (10, 20))  # no format that we can write has one
    (polygon,) = drawn(images, tmp_path / "m.geojson")
    assert np.min(polygon["coordinates"][0], axis=0).tolist() == [-10, -20]
