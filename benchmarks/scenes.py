"""Scenes: real files' maps read back, a mosaic against its tiles, and a huge scene with a kill.

python benchmarks/scenes.py files RUN SCENES WORK     every file of a folder, in all three formats
python benchmarks/scenes.py mosaic RUN TEST WORK      TEST has class folders of equal, square tiles
python benchmarks/scenes.py huge WORK [--side 40000]

`huge` measures memory and resuming, not an encoder: its model is a small, untrained convnet at
32 px, and its tiled GeoTIFF repeats three patterns, so that it is quick to write.
"""

import argparse
import csv
import json
import math
import random
import signal
import subprocess
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from common import fewlabel, report
from PIL import Image
from rasterio.warp import transform

_WINDOW = 256


def rows_of(table: Path) -> dict[str, dict[str, str]]:
    with table.open(newline="") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def centre_of(name: str) -> tuple[float, float]:
    x, y, size = (int(part.split("=")[1]) for part in name.split("#")[1].split(","))
    return x + size / 2, y + size / 2


def labels_at(map_file: Path, places: list[tuple[float, float]]) -> list[str | None]:
    """What rasterio finds at these coordinates of the map's own system."""
    with rasterio.open(map_file) as dataset:
        classes = json.loads(dataset.tags()["classes"])
        return [classes.get(str(value)) for (value,) in dataset.sample(places, indexes=1)]


def files(run: Path, scenes: Path, work: Path) -> None:
    from fewlabel import predict

    for scene in sorted(scenes.iterdir()):
        with rasterio.open(scene) as dataset:
            crs, to_map, tile = dataset.crs, dataset.transform, min(128, dataset.width // 2)
        out, maps = work / f"{scene.name}.csv", work / f"{scene.name}-map"
        for kind in ("png", "tif", "geojson"):
            result = predict(run, scene, out, tile=tile, map=f"{maps}.{kind}", overwrite=True)
        rows = rows_of(out)
        places = [to_map * centre_of(name) for name in rows]
        found = labels_at(Path(f"{maps}.tif"), places)
        features = json.loads(Path(f"{maps}.geojson").read_text())["features"]
        middles = np.array([np.mean(f["geometry"]["coordinates"][0][:4], axis=0) for f in features])
        middles = transform("OGC:CRS84", crs, *middles.T) if crs else middles.T
        under = labels_at(Path(f"{maps}.tif"), list(zip(*middles, strict=True)))
        with rasterio.open(f"{maps}.tif") as dataset:
            is_placed_alike = (dataset.crs, dataset.transform) == (crs, to_map)
        report(
            scene=scene.name,
            windows=len(rows),
            empty=result.empty_windows,
            classes=len(set(found)),
            same_system_and_transform=is_placed_alike,
            geotiff_right=sum(a == b["label"] for a, b in zip(found, rows.values(), strict=True)),
            geojson_right=sum(
                a == b["properties"]["label"] for a, b in zip(under, features, strict=True)
            ),
        )


def mosaic(run: Path, test: Path, work: Path) -> None:
    tiles = sorted(test.glob("*/*"))
    random.Random(0).shuffle(tiles)
    side, columns = Image.open(tiles[0]).width, math.ceil(math.sqrt(len(tiles)))
    pixels = np.zeros((side * math.ceil(len(tiles) / columns), side * columns, 3), np.uint8)
    names = {}
    for number, tile in enumerate(tiles):
        y, x = (side * at for at in divmod(number, columns))
        pixels[y : y + side, x : x + side] = Image.open(tile).convert("RGB")
        names[f"{tile.parent.name}/{tile.name}"] = f"mosaic.tif#x={x},y={y},size={side}"
    profile = {"height": len(pixels), "width": side * columns, "count": 3, "dtype": "uint8"}
    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 4e5, 0, -10, 56e5)}
    with rasterio.open(work / "mosaic.tif", "w", nodata=0, tiled=True, **profile, **place) as file:
        file.write(np.moveaxis(pixels, 2, 0))  # the last row's rest is no-data
    fewlabel("predict", run, test, "--out", work / "alone.csv", "--overwrite")
    words = ["--tile", side, "--out", work / "mosaic.csv", "--overwrite"]
    result = fewlabel("predict", run, work / "mosaic.tif", *words).result
    alone, windows = rows_of(work / "alone.csv"), rows_of(work / "mosaic.csv")
    answers = [(n.split("/")[0], alone[n]["label"], windows[w]["label"]) for n, w in names.items()]
    report(
        tiles=len(tiles),
        windows=len(windows),
        empty=result["empty_windows"],
        accuracy_alone=np.mean([truth == one for truth, one, _ in answers]),
        accuracy_in_mosaic=np.mean([truth == other for truth, _, other in answers]),
        same_answer=sum(one == other for _, one, other in answers),
    )


def huge(work: Path, side: int) -> None:
    y, x = np.mgrid[:_WINDOW, :_WINDOW] // 32 % 2 * 120 + 60
    patterns = {"across": y, "down": x, "checks": np.where(x == y, 60, 180)}
    patterns = {name: np.dstack([own] * 3).astype(np.uint8) for name, own in patterns.items()}
    kinds, count = list(patterns), math.ceil(side / _WINDOW)
    truth = np.random.default_rng(0).integers(len(kinds), size=(count, count))
    packed = [zlib.compress(own.tobytes()) for own in patterns.values()]
    scene, map_file = work / "huge.tif", work / "huge-map.tif"
    tifffile.imwrite(
        scene,
        (packed[kind] for kind in truth.flat),
        shape=(side, side, 3),
        dtype="uint8",
        tile=(_WINDOW, _WINDOW),
        compression="zlib",
        photometric="rgb",
    )
    to_map = rasterio.Affine(0.5, 0, 4e5, 0, -0.5, 56e5)
    with rasterio.open(scene, "r+") as dataset:
        dataset.crs, dataset.transform, dataset.nodata = "EPSG:32632", to_map, 0
    for name, own in patterns.items():
        (work / "chips" / name).mkdir(parents=True, exist_ok=True)
        for number in range(5):
            Image.fromarray(own + number).save(work / "chips" / name / f"{number}.png")
    model = ["--init", "none", "--set", "architecture=convnet", "--image-size", 32, "--steps", 0]
    chips, run = work / "chips", work / "tiny"
    fewlabel("fit", chips, "--labels", chips, "--out", run, "--no-report", *model)

    words = ["predict", run, scene, "--tile", _WINDOW, "--map", map_file, "--overwrite"]
    command = [sys.executable, "-m", "fewlabel", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        progress = next((line for line in process.stderr if line.startswith("Embedding")), None)
        process.send_signal(signal.SIGKILL)
    report(killed_at=progress, status=process.returncode)
    resumed = fewlabel(*words)
    whole = [(row, column) for row in range(side // _WINDOW) for column in range(side // _WINDOW)]
    found = labels_at(
        map_file, [to_map * ((c + 0.25) * _WINDOW, (r + 0.25) * _WINDOW) for r, c in whole]
    )
    report(
        windows=resumed.result["images"],
        seconds_after_the_kill=round(resumed.seconds),
        peak_gigabytes=round(resumed.peak_gigabytes, 2),
        checked=len(whole),
        right=sum(label == kinds[truth[at]] for label, at in zip(found, whole, strict=True)),
        map_megabytes=round(map_file.stat().st_size / 1e6, 1),
    )
    scene.touch()  # so that nothing is in the cache
    unbroken = fewlabel(*words[:-2], work / "huge-map.png", "--overwrite")
    report(
        unbroken_to_png_seconds=round(unbroken.seconds),
        peak_gigabytes=round(unbroken.peak_gigabytes, 2),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("files", "mosaic", "huge"))
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--side", type=int, default=40_000)
    arguments = parser.parse_args()
    arguments.paths[-1].mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    if arguments.part == "huge":
        huge(*arguments.paths, arguments.side)
    else:
        {"files": files, "mosaic": mosaic}[arguments.part](*arguments.paths)


if __name__ == "__main__":
    main()
