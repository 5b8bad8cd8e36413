"""Fashion-MNIST in random colours, which say nothing of the class, for runs from scratch.

python benchmarks/tinted.py FASHION_MNIST OUT

FASHION_MNIST holds the collection's four files. OUT gets train/ and test/ with class folders.
"""

import argparse
from pathlib import Path

import numpy as np
from collection import fashion_mnist
from PIL import Image

COUNTS = {"train": 10_000, "test": 2_000}


def tinted(grey: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A light colour for the garment, on a dark one."""
    dark, light = generator.uniform(0, 110, 3), generator.uniform(145, 255, 3)
    return (dark + (light - dark) * grey[..., None] / 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    args, generator = parser.parse_args(), np.random.default_rng(0)
    for part, count in COUNTS.items():
        images, labels = fashion_mnist(args.source, part)
        for number in range(count):
            path = args.out / part / str(labels[number]) / f"{number:05}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(tinted(images[number], generator)).save(path)


if __name__ == "__main__":
    main()
