import csv
import io
import json
import shutil
import sys
from itertools import product

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.warp import transform
from samples import CLASSES, stripes

import fewlabel
from fewlabel.commands import export
from fewlabel.data.columns import Columns
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.images.decode import decode_whole
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import read_labels
from fewlabel.data.scan import scan
from fewlabel.data.scenes.areas import areas
from fewlabel.data.scenes.grid import Axis, empty_windows, tiling_of
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError
from fewlabel.features import answers
from fewlabel.labelling.app import make_app
from fewlabel.labelling.session import open_session
from fewlabel.options.applying import ExportOptions
from fewlabel.options.labelling import LabelOptions

pytestmark = [
    pytest.mark.xdist_group("scenes"),
    pytest.mark.filterwarnings("ignore:Use `@` matmul"),
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]
CRS, ROTATED = "EPSG:32632", rasterio.Affine(8, 6, 400_000, 6, -8, 5_600_000)
SIDE = 24
NOISE = np.random.default_rng(0).integers(1, 256, (50, 72, 3), dtype=np.uint8)


def write_scene(file, values, **profile):
    height, width, count = values.shape
    profile = {"crs": CRS, "transform": ROTATED, "dtype": values.dtype} | profile
    with rasterio.open(file, "w", width=width, height=height, count=count, **profile) as dataset:
        dataset.write(np.moveaxis(values, 2, 0))
    return file


def write_slide(file, values, power):
    about = f"Aperio Image Library\n|AppMag = {power}|MPP = {10 / power}"
    with tifffile.TiffWriter(file) as tiff:
        for level in (values, values[::4, ::4]):
            tiff.write(level, tile=(16, 16), compression="zlib", description=about, metadata=None)


def write_shapes(file, *shapes, **top):
    features = [
        {"type": "Feature", "properties": own, "geometry": {"type": kind, "coordinates": places}}
        for own, kind, places in shapes
    ]
    file.write_text(json.dumps({"type": "FeatureCollection", **top, "features": features}))
    return file


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def on_earth(x, y):
    return [own[0] for own in transform(CRS, "EPSG:4326", *zip(ROTATED * (x, y), strict=True))]


def windows(source, tile=SIDE, stride=None, magnification=None):
    return scan(
        source, tiling=Tiling(tile=tile, stride=stride or tile, magnification=magnification)
    )


def labels_by_place(labels, source, tile=SIDE):
    found = read_labels(labels, windows(source, tile), source)
    return {(w.x // tile, w.y // tile): found.labels[name] for name, w in found.images.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, dinov2):
    """A rotated scene of 7 by 8 tiles and a margin, whose first column is no-data, and its run."""
    root, random = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    values, points = np.zeros((8 * SIDE, 7 * SIDE + 10, 3), np.uint8), []
    (root / "tiles").mkdir()
    for row, column in product(range(8), range(1, 8)):
        kind, x, y = CLASSES[(row + column) % 3], column * SIDE, row * SIDE
        tile = stripes(kind, random).clip(1)
        values[y : y + SIDE, x : x + SIDE] = tile[:, : values.shape[1] - x]
        if column < 7:
            Image.fromarray(tile).save(root / "tiles" / f"x={x},y={y},size={SIDE}.png")
        if row % 2 == 0 and column in (1, 3, 5):
            points.append(({"Class": kind}, "Point", on_earth(x + 5, y + 20)))
    scene = write_scene(root / "scene.tif", values, nodata=0)
    labels = write_shapes(root / "points.geojson", *points)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewlabel.classify.folds.HELD_OUT_ENOUGH", 1)
        options = {"init": dinov2, "steps": 0, "image_size": 16, "report": False}
        fewlabel.fit(scene, labels, root / "run", tile=SIDE, **options)
    return root


@given(st.integers(1, 40), st.integers(0, 90), st.integers(1, 50))
def test_each_pixel_belongs_to_one_window_that_holds_it(size, more, stride):
    axis = Axis(size + more, size, stride)
    for pixel in range(axis.length):
        holding = [start for start in axis.starts if start <= pixel < start + size]
        owners = [start for start, (low, high) in axis.spans.items() if low <= pixel < high]
        assert holding or stride > size
        assert len(owners) == bool(holding) and set(owners) <= set(holding)
        assert axis.start_for(pixel + 0.5) == next(iter(owners), None)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.npy", "a.jp2", "turned.png", "turned.tif"])
def test_a_window_is_that_part_of_the_upright_image(tmp_path, name):
    file, exif = tmp_path / name, Image.Exif()
    if name.startswith("turned"):
        exif[274] = 6
        Image.fromarray(np.rot90(NOISE)).save(file, exif=exif)
    elif name == "a.npy":
        np.save(file, NOISE)
    else:
        Image.fromarray(NOISE).save(file)
    found = windows(file, stride=16)
    places = list(product((0, 16, 26), (0, 16, 32, 48)))
    assert list(found) == [f"{name}#x={x},y={y},size=24" for y, x in places]
    for (y, x), window in zip(places, found.values(), strict=True):
        assert (decode_whole(window, side=24).pixels == NOISE[y : y + 24, x : x + 24]).all()
    assert [*tmp_path.iterdir()] == [file]


def test_deep_bands_are_read_as_in_a_file_of_their_own_and_gaps_are_counted(tmp_path, capsys):
    values = np.random.default_rng(0).normal(500, 90, (24, 72, 5)).astype(np.float32)
    values[:, :30] = np.nan
    found = windows(write_scene(tmp_path / "a.tif", values))
    assert [w.x for w in found.values()] == [24, 48] and empty_windows(found) == 1
    assert "skipped 1 of no data" in capsys.readouterr().err
    bands, alone = measure_bands(found), write_scene(tmp_path / "b.tif", values[:, 24:48])
    one, other = (decode_whole(o, side=8, bands=bands) for o in (next(iter(found.values())), alone))
    assert bands.count == 5 and (one.pixels == other.pixels).all()


def test_a_microscopes_channel_pages_and_a_stack_stay_whole(tmp_path):
    values = np.arange(2 * 2 * 24 * 48, dtype=np.uint16).reshape(2, 2, 24, 48)
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, metadata={"axes": "ZCYX"})
    bands = measure_bands(windows(tmp_path / "a.tif"), stack="max")
    assert bands.count == 2 and bands.ranges["integer"].high[1] == values.max()


def test_small_empty_and_broken_files_are_accounted_for(folder, tmp_path):
    Image.fromarray(NOISE[:20, :24]).save(tmp_path / "small.png")
    Image.fromarray(NOISE[:10, :25]).save(tmp_path / "thin.png")
    write_scene(tmp_path / "empty.tif", NOISE * 0, nodata=0)
    (tmp_path / "broken.svs").write_bytes(b"II*\0" + bytes(200))
    found = fewlabel.predict(folder / "run", tmp_path)
    assert found.paths == ["small.png", *(f"thin.png#x={x},y=0,size=10" for x in (0, 10, 15))]
    reasons = {each.path: each.reason for each in found.skipped}
    assert reasons.keys() == {"broken.svs", "empty.tif"} and "no data" in reasons["empty.tif"]


def test_slides_are_read_at_one_magnification_without_their_glass(tmp_path, monkeypatch):
    values = np.full((128, 256, 3), 240, np.uint8)
    values[:, 128:] = (200, 110, 170)
    write_slide(tmp_path / "fine.svs", values, 40)
    write_slide(tmp_path / "coarse.svs", values[::2, ::2], 20)
    found = windows(tmp_path, 64)
    assert list(found) == ["coarse.svs#x=64,y=0,size=64", "fine.svs#x=128,y=0,size=128"]
    assert tiling_of(found).magnification == 20 and empty_windows(found) == 2
    assert areas(found) == pytest.approx([32e-6**2] * 2, abs=1e-15)
    (window,) = windows(tmp_path / "fine.svs", 32, magnification=10).values()
    decoded = decode_whole(window, side=32)
    assert decoded.shape == (32, 32) and (decoded.pixels == (200, 110, 170)).all()
    with pytest.raises(InputError, match="Add --tile"):
        scan(tmp_path)
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(InputError, match="pip install openslide-python"):
        windows(shutil.copy(tmp_path / "fine.svs", tmp_path / "new.svs"))


def test_windows_that_touch_or_overlap_are_one_group(folder, tmp_path):
    places = [(24, 0), (48, 24), (60, 36), (120, 0), (120, 36)]
    rows = [f'"scene.tif#x={x},y={y},size=24",a' for x, y in places]
    (tmp_path / "l.csv").write_text("\n".join(["path,label", *rows]))
    scene = folder / "scene.tif"
    labelled = read_labels(tmp_path / "l.csv", windows(scene, stride=12), scene)
    groups = labelled.related(row.split('"')[1] for row in rows)
    assert len(set(groups[:3])) == 1 and len(set(groups)) == 3
    for images, advice in ((scan(scene), "add --tile 24"), (windows(scene), "not cut with --tile")):
        with pytest.raises(InputError, match=advice):
            read_labels(tmp_path / "l.csv", images, scene)


def test_a_scenes_own_label_goes_to_its_windows_as_one_group(tmp_path):
    for number, name in enumerate("ab"):
        (tmp_path / "all" / name).mkdir(parents=True)
        Image.fromarray(NOISE[number:]).save(tmp_path / "all" / name / f"{name}.png")
    (tmp_path / "l.csv").write_text('path,label\na.png,a\nb,b\n"b.png#x=0,y=0,size=8",a\n')
    images = windows(tmp_path / "all", 8, 40)
    for labels, counts in (("all", {"a": 4, "b": 4}), ("l.csv", {"a": 5, "b": 3})):
        found = read_labels(tmp_path / labels, images, tmp_path / "all")
        assert found.counts() == counts and len(set(found.groups.values())) == 2


@pytest.mark.parametrize("system", [None, "EPSG::32632", "EPSG::4326", "unnamed"])
def test_polygons_label_windows_in_any_coordinate_system(folder, tmp_path, system):
    def ring(*edges):
        is_own = system in ("EPSG::32632", "unnamed")
        return [ROTATED * place if is_own else on_earth(*place) for place in box(*edges)]

    named = {"crs": {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{system}"}}}
    labels = write_shapes(
        tmp_path / "a.geojson",
        ({"label": 2}, "Polygon", [ring(72, 48, 96, 72)]),
        ({"label": 1.0}, "Polygon", [ring(24, 0, 100, 72), ring(48, 24, 72, 48)]),
        ({"label": 3}, "MultiPolygon", [[ring(122, 122, 126, 126)], [ring(900, 0, 990, 90)]]),
        ({"label": None}, "Polygon", [ring(24, 144, 72, 192)]),
        **named if system and "EPSG" in system else {},
    )
    expected = dict.fromkeys(product((1, 2, 3), (0, 1, 2)), "1") | {(3, 2): "2", (5, 5): "3"}
    del expected[2, 1]
    assert labels_by_place(labels, folder / "scene.tif") == expected


def test_qupaths_files_go_to_the_slides_that_they_are_named_after(tmp_path, capsys):
    for name in ("images", "drawn"):
        (tmp_path / name).mkdir()
    for name in "ab":
        Image.fromarray(NOISE).save(tmp_path / "images" / f"{name}.png")
    tumour, stroma = ({"name": "x", "classification": {"name": n}} for n in ("Tumor", "Stroma"))
    write_shapes(
        tmp_path / "drawn" / "a.geojson",
        (tumour, "MultiPoint", [[1, 1], [50, 3]]),
        (stroma, "Point", [52, 5]),
    )
    write_shapes(tmp_path / "drawn" / "b.geojson", (stroma, "Polygon", [box(24, 0, 48, -24)]))
    images = windows(tmp_path / "images")
    found = read_labels(tmp_path / "drawn", images, tmp_path / "images").labels
    assert found == {"a.png#x=0,y=0,size=24": "Tumor", "b.png#x=24,y=0,size=24": "Stroma"}
    assert "several classes fall in 'a.png#x=48,y=0,size=24'" in capsys.readouterr().err
    (tmp_path / "drawn" / "Tumor").mkdir()
    assert read_labels(tmp_path / "drawn", images, tmp_path / "images").labels == found
    assert "not the folders of" in capsys.readouterr().err
    for name, shape, message in (
        ("c", (tumour, "Point", [1, 1]), "Name it after its image"),
        ("a", (tumour, "Point", [999, 1]), "No shape of"),
        ("a", ({"kind": "x"}, "Point", [1, 1]), "--label-column"),
        ("a", (tumour, "Polygon", [1, 1]), "not valid GeoJSON"),
    ):
        with pytest.raises(InputError, match=message):
            read_labels(write_shapes(tmp_path / f"{name}.geojson", shape), images, tmp_path)


def test_windows_score_as_their_tiles_and_each_map_puts_them_in_place(folder, tmp_path, cli):
    run, scene, out = folder / "run", folder / "scene.tif", tmp_path / "p.csv"
    for kind in ("png", "tif", "geojson"):
        words = ["--map", tmp_path / f"m.{kind}", "--out", out, "--overwrite", "--json"]
        assert cli("predict", run, scene, *words).json["empty_windows"] == 8
    rows = {row["path"].split("#")[1]: row for row in csv.DictReader(out.read_text().splitlines())}
    alone = fewlabel.predict(run, folder / "tiles")
    for name, label, confidence in zip(alone.paths, alone.labels, alone.confidences, strict=True):
        assert rows[name[:-4]]["label"] == label
        assert float(rows[name[:-4]]["confidence"]) == pytest.approx(confidence, abs=0.02)
    assert len(set(alone.labels)) == 3 and Image.open(tmp_path / "m.png").width > 1000
    with rasterio.open(tmp_path / "m.tif") as dataset:
        assert (dataset.crs, dataset.transform) == (CRS, ROTATED)
        classes, values = json.loads(dataset.tags()["classes"]), dataset.read(1)
        for window in windows(scene).values():
            ((value, _),) = dataset.sample([ROTATED * (window.x + 12, window.y + 12)])
            assert classes[str(value)] == rows[f"x={window.x},y={window.y},size=24"]["label"]
    assert not values[:, :24].any() and values[:, 24:].all()
    checked = json.loads((tmp_path / "m.geojson").read_text())
    for feature in checked["features"]:
        feature["properties"]["confidence"] = None
    (tmp_path / "checked.geojson").write_text(json.dumps(checked))
    polygons = read_labels(tmp_path / "checked.geojson", windows(scene), scene).labels
    assert polygons == {row["path"]: row["label"] for row in rows.values()}
    audit = fewlabel.audit(run, scene)
    assert audit.by_area and {name: own.share for name, own in audit.shares.items()} == (
        pytest.approx(
            {n: (values == int(v)).sum() / (values > 0).sum() for v, n in classes.items()}
        )
    )
    assert "predictions" in cli("audit", run, scene, "--labels", tmp_path / "m.geojson").err


def test_an_audits_sample_counts_by_area(folder, tmp_path):
    scene = folder / "scene.tif"
    rows = [f'"{n}",{CLASSES[w.x > 140]}' for n, w in windows(scene).items()]
    (tmp_path / "all.csv").write_text("\n".join(["path,label", *rows]))
    shares = fewlabel.audit(folder / "run", scene, tmp_path / "all.csv").shares
    assert shares[CLASSES[1]].share == pytest.approx(34 / 154)  # and not 2 columns of 7


def test_a_broken_off_prediction_goes_on_where_it_was(folder, tmp_path, monkeypatch):
    def extract(bundle, images, *others, **options):
        asked.append(len(images))
        chunks = whole(bundle, images, *others, **options)
        if len(asked) == 1:
            yield dict(list(next(chunks).items())[:20])
            raise KeyboardInterrupt
        yield from chunks

    scene, whole, asked = shutil.copy(folder / "scene.tif", tmp_path), answers.extract, []
    expected = fewlabel.predict(folder / "run", folder / "scene.tif").labels
    monkeypatch.setattr(answers, "extract", extract)
    with pytest.raises(KeyboardInterrupt):
        fewlabel.predict(folder / "run", scene)
    assert fewlabel.predict(folder / "run", scene).labels == expected
    write_scene(scene, NOISE)
    fewlabel.predict(folder / "run", scene)
    assert asked == [56, 36, 9]


def test_the_page_shows_a_windows_surroundings_and_the_report_finds_it(folder, tmp_path):
    options = LabelOptions(folder / "run", folder / "scene.tif", tmp_path / "l.csv", random=True)
    name = "scene.tif#x=48,y=0,size=24"
    with open_session(options) as session:
        client, number = make_app(session, "t", print).test_client(), [*session.images].index(name)
        shown = Image.open(io.BytesIO(client.get(f"/t/image/{number}/large").data))
        client.post("/t/answer", json={"ids": [number], "label": "down"})
    third, own = shown.width // 3, decode_whole(session.images[name], side=24, bands=PICTURES)
    inside = np.asarray(shown.crop((third, 0, 2 * third, third)).resize((24, 24)), dtype=int)
    assert np.abs(inside - own.pixels)[2:-2, 2:-2].mean() < 8
    assert np.allclose(shown.getpixel((third + 2, third // 2)), (255, 255, 0), atol=40)
    assert f'"{name}",down' in (tmp_path / "l.csv").read_text()
    page = fewlabel.report(folder / "run", tmp_path / "r.html").out
    assert "data:image/jpeg" in (tmp_path / page).read_text()


def test_mistakes_are_explained(folder, tmp_path, cli, monkeypatch):
    run, scene, out = folder / "run", folder / "scene.tif", ["--out", tmp_path / "p.csv"]
    Image.new("RGB", (600, 600)).save(tmp_path / "large.png")
    assert "--tile PX" in cli("predict", run, tmp_path / "large.png", "--tile", 0, *out).err
    for words, message in (
        (["--tile", 0, "--map", tmp_path / "m.png"], "Add --tile"),
        (["--map", tmp_path / "m.shp"], "End --map in"),
        (["--map", tmp_path / "large.png"], "already exists"),
        (["--map", scene, "--overwrite"], "one of the images"),
    ):
        outcome = cli("predict", run, scene, *words)
        assert outcome.status == 2 and message in outcome.err
    assert "Add --tile" in cli("inspect", scene, "--stride", 8).err
    monkeypatch.setattr("fewlabel.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install rasterio"):
        windows(write_scene(tmp_path / "new.tif", NOISE))


def test_one_file_of_points_serves_scenes_all_over_the_world(tmp_path):
    (images := tmp_path / "images").mkdir()
    write_scene(images / "europe.tif", NOISE)
    degrees = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.01, 0, 99, 0, -0.01, 0.1)}
    write_scene(images / "sumatra.png", NOISE, **degrees)  # placed by a file beside it
    points = ({"label": "a"}, "Point", on_earth(30, 5)), ({"label": "b"}, "Point", [99.1, 0])
    found = read_labels(write_shapes(tmp_path / "p.geojson", *points), windows(images), images)
    assert found.labels == {"europe.tif#x=24,y=0,size=24": "a", "sumatra.png#x=0,y=0,size=24": "b"}


def test_a_damaged_part_costs_only_its_windows_and_control_points_reach_the_map(folder, tmp_path):
    gcps = [rasterio.control.GroundControlPoint(r, c, c, -r) for r, c in ((0, 0), (9, 0), (0, 9))]
    layout = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}
    scene = write_scene(tmp_path / "a.tif", NOISE, nodata=0, transform=None, gcps=gcps, **layout)
    with tifffile.TiffFile(scene) as tiff, scene.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[0])
        file.write(bytes(99))
    found = fewlabel.predict(folder / "run", scene, map=tmp_path / "m.tif")
    assert len(found.paths) == 8 and "damaged" in found.skipped[0].reason
    with rasterio.open(tmp_path / "m.tif") as dataset:
        assert [point.y for point in dataset.gcps[0]] == [0, -9, 0] and dataset.gcps[1] == CRS
    with pytest.raises(InputError, match="control points"):
        fewlabel.predict(folder / "run", scene, map=tmp_path / "m.geojson")


def test_shapes_of_another_slide_never_land_on_the_only_one(tmp_path):
    Image.fromarray(NOISE).save(slide := tmp_path / "a.png")
    own = write_shapes(tmp_path / "a.geojson", ({"label": "x"}, "Point", [1, 1]))
    write_shapes(tmp_path / "b.geojson", ({"label": "y"}, "Point", [30, 1]))
    named = write_shapes(tmp_path / "all.json", ({"label": "y", "path": "b.png"}, "Point", [1, 1]))
    for labels in (tmp_path, named):
        with pytest.raises(InputError, match="Name it after its image"):
            labels_by_place(labels, slide)
    own.unlink()
    assert labels_by_place(tmp_path, slide) == {(1, 0): "y"}


def test_int8_is_checked_on_the_runs_windows(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabel.commands.export.export", lambda *_, int8_by, **rest: int8_by)
    for images in (None, folder / "scene.tif"):
        options = ExportOptions(folder / "run", tmp_path / "m.onnx", int8=True, images=images)
        assert export.run(options).keys() == windows(folder / "scene.tif").keys()


def test_the_page_keeps_a_labelled_scene_one_group_and_says_what_it_cannot_clear(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    (tmp_path / "l.csv").write_text("path,label\na.png,x\n")
    images = windows(tmp_path, 8, 40)
    file = LabelFile(tmp_path / "l.csv", images, tmp_path, Columns())
    with pytest.raises(InputError, match="its whole scene"):
        file.relabel([*images][:1], "")
    file.replace_class("x", "y", note_old=False)
    assert file.labelled.counts() == {"y": 4} and len({*file.labelled.related(images)}) == 1


def test_a_broken_file_does_not_keep_a_tiled_run_from_sorting_small_images(folder, tmp_path):
    (images := tmp_path / "images").mkdir()
    Image.fromarray(NOISE[:SIDE, :SIDE]).save(images / "small.png")
    (images / "broken.png").write_bytes(b"")
    fewlabel.predict(folder / "run", images, sort_into=tmp_path / "sorted")
    assert [link.name for link in tmp_path.glob("sorted/*/*")] == ["small.png"]
