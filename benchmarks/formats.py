"""Every image in a folder against ImageMagick's reading, and the EXIF orientations' embeddings.

python benchmarks/formats.py FOLDER

FOLDER/exif_orientation, if there is one, holds one scene in each orientation.
"""

import argparse
import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
from common import report
from PIL import Image

import fewlabel
from fewlabel.data.images.decode import decode_whole
from fewlabel.data.scan import scan
from fewlabel.options.learning import DEFAULT_START

_SIDE = 32
_AGREES = 2.0  # mean difference, of 255


def by_imagemagick(path: Path) -> np.ndarray:
    program = shutil.which("magick") or "convert"
    on_white = ["-background", "white", "-alpha", "remove", "-alpha", "off"]
    # Converting a PNG file would apply its gamma, which we ignore, as Pillow does.
    as_rgb = ["-set", "colorspace", "sRGB"] if path.suffix == ".png" else ["-colorspace", "sRGB"]
    command = [program, f"{path}[0]", "-auto-orient", *as_rgb, *on_white]
    stored = subprocess.run([*command, "-depth", "8", "ppm:-"], capture_output=True, check=True)
    image = Image.open(io.BytesIO(stored.stdout)).convert("RGB")  # raw pixels behind a header
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, gaps = parser.parse_args().folder, {}
    for name, path in scan(folder).items():
        ours = decode_whole(path, side=_SIDE).pixels.astype(float)
        try:
            gaps[name] = float(np.abs(ours - by_imagemagick(path)).mean())
        except subprocess.CalledProcessError:
            report(image=name, imagemagick="cannot read it")
    for name, gap in gaps.items():
        if gap > _AGREES:
            report(image=name, mean_difference=round(gap, 1))
    report(compared=len(gaps), agree=sum(gap <= _AGREES for gap in gaps.values()))
    if (turned := folder / "exif_orientation").is_dir():
        features = fewlabel.embed(DEFAULT_START, turned).embeddings
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        report(orientations=len(features), least_cosine=float((features @ features.T).min()))


if __name__ == "__main__":
    main()
