"""Reading images, against a bare Pillow loop.

python benchmarks/decode.py TILES PHOTOS WORK

TILES is a folder of small images. PHOTOS is a folder of JPEG photos, from which 12-megapixel
mosaics are made in the new folder WORK. The files are in the system's page cache for everyone.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from pathlib import Path

import numpy as np
from common import report
from PIL import Image

from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.scan import scan
from fewlabel.runtime.cache import clear


def bare(path: Path, side: int) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))


def compare(name: str, folder: Path, side: int, rounds: int) -> None:
    def one_core():
        return [bare(path, side) for path in sorted(folder.rglob("*.jpg"))]

    def every_core():
        paths = sorted(folder.rglob("*.jpg"))
        with ProcessPoolExecutor() as pool:
            chunk = max(1, len(paths) // 100)
            return list(pool.map(bare, paths, [side] * len(paths), chunksize=chunk))

    def ours():
        images = scan(folder)
        return decode_once(images, side=side, skipped={}, bands=measure_bands(images))

    cases = {"pillow": one_core, "pillow_processes": every_core, "first": ours, "second": ours}
    seconds = {case: [] for case in cases}
    for _ in range(rounds):
        clear()
        for case, work in cases.items():
            began = time.perf_counter()
            count = len(work())
            seconds[case].append(round(time.perf_counter() - began, 3))
    for case, values in seconds.items():
        figures = {"median": statistics.median(values), "range": [min(values), max(values)]}
        report(images=name, count=count, case=case, **figures)


def write_mosaics(photos: Path, folder: Path, count: int) -> None:
    """Photos side by side at their own size, so that the files have a camera's detail."""
    folder.mkdir(parents=True, exist_ok=True)
    sources = cycle(sorted(photos.rglob("*.jpg")))
    for number in range(count):
        mosaic = Image.new("RGB", (4000, 3000))
        for corner in product(range(0, 4000, 400), range(0, 3000, 300)):
            mosaic.paste(Image.open(next(sources)).resize((400, 300)), corner)
        mosaic.save(folder / f"{number}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tiles", "photos", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["FEWLABEL_CACHE"] = str(args.work / "cache")
    write_mosaics(args.photos, args.work / "photos", 32)
    compare("tiles", args.tiles, 64, args.rounds)
    compare("12-megapixel photos", args.work / "photos", 224, args.rounds)


if __name__ == "__main__":
    main()
