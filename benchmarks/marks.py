"""Collections with small faults, made by drawing marks of several kinds on other images.

python benchmarks/marks.py IMAGES OUT [--count N]

OUT gets class folders in `train` and `test`, and `masks`. A mark covers about 1% of its image.
"""

import argparse
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

KINDS = ("scratch", "spot", "stain")
_SIDE, _MARKED_SHARE, _TEST_SHARE = 224, 0.3, 1 / 3


def marked(image: Image.Image, kind: str, draw: random.Random) -> tuple[Image.Image, Image.Image]:
    """The image with a mark, and the mark's mask."""
    mask, size = Image.new("L", image.size), draw.uniform(0.7, 1.4) * _SIDE
    x, y, pen = draw.uniform(0.1, 0.9) * _SIDE, draw.uniform(0.1, 0.9) * _SIDE, ImageDraw.Draw(mask)
    if kind == "scratch":
        points, angle = [(x, y)], draw.uniform(0, 2 * math.pi)
        for _ in range(6):
            angle += draw.gauss(0, 0.4)
            x, y = x + 0.035 * size * math.cos(angle), y + 0.035 * size * math.sin(angle)
            points.append((x, y))
        pen.line(points, fill=255, width=2)
    else:
        across, down = (size * draw.uniform(0.03, 0.06) for _ in range(2))
        pen.ellipse([x - across, y - down, x + across, y + down], fill=255)
    colour = {"scratch": (20, 20, 20), "spot": (235, 235, 235), "stain": (150, 90, 30)}[kind]
    paint = Image.blend(image, Image.new("RGB", image.size, colour), 0.75)
    softened = mask.filter(ImageFilter.GaussianBlur(2 if kind == "stain" else 0.6))
    return Image.composite(paint, image, softened), mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=450)
    args = parser.parse_args()
    draw, paths = random.Random(0), sorted(p for p in args.images.rglob("*.*") if p.is_file())
    (args.out / "masks").mkdir(parents=True)
    for number, path in enumerate(draw.sample(paths, args.count)):
        image = Image.open(path).convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
        kind = draw.choice(KINDS) if draw.random() < _MARKED_SHARE else "good"
        if kind != "good":
            image, mask = marked(image, kind, draw)
            mask.save(args.out / "masks" / f"{number}.png")
        folder = args.out / ("test" if number < _TEST_SHARE * args.count else "train") / kind
        folder.mkdir(parents=True, exist_ok=True)
        ImageEnhance.Brightness(image).enhance(draw.uniform(0.7, 1.2)).save(
            folder / f"{number}.png"
        )


if __name__ == "__main__":
    main()
