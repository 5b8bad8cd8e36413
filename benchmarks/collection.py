"""The ten collections that accuracy is measured on, and the draws of labels from them."""

import gzip
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

DEVELOPMENT = ("eurosat", "long-tail", "cifar10", "blood", "plankton", "solar-cells")
UNSEEN = ("fashion-mnist", "flowers", "traffic-signs", "waste")
SHOTS = 5


@dataclass(frozen=True)
class Collection:
    train: Path  # class folders, whose names only `draw` reads
    test: list[Path]

    def draw(self, number: int, shots: int = SHOTS) -> dict[str, str]:
        """So many random labels of each class, by the image's name within `train`."""
        by_class, generator = defaultdict(list), random.Random(number)
        for path in sorted(self.train.glob("*/*")):
            by_class[path.parent.name].append(f"{path.parent.name}/{path.name}")
        return {
            name: label
            for label, names in by_class.items()
            for name in generator.sample(names, min(shots, len(names)))
        }


def open_collection(data: Path, name: str, scratch: Path, *, test_images: int) -> Collection:
    """`data` holds a folder for each collection. What must be made of it goes into `scratch`."""
    folder = data / name
    if name == "long-tail":
        folder = linked(_long_tail(data / "eurosat"), scratch / name)
    elif any(folder.glob("*-ubyte.gz")):
        folder = _unpacked(folder, scratch / name)
    elif not (folder / "train").is_dir():
        images = sorted(folder.glob("*/*"))
        train = [path for number, path in enumerate(images) if number % 3]
        folder = linked({"train": train, "test": images[::3]}, scratch / name)
    test = sorted((folder / "test").glob("*/*"))
    return Collection(folder / "train", random.Random(0).sample(test, min(test_images, len(test))))


def _long_tail(folder: Path) -> dict[str, list[Path]]:
    """All of the first class, a tenth of the second, a hundredth of the third, and so on."""
    return {
        part: [
            path
            for number, own in enumerate(sorted((folder / part).iterdir()))
            for path in sorted(own.iterdir())[:: 10 ** (number % 3)]
        ]
        for part in ("train", "test")
    }


def linked(parts: dict[str, list[Path]], folder: Path) -> Path:
    for part, paths in parts.items():
        for path in paths:
            if not (link := folder / part / path.parent.name / path.name).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
    return folder


def fashion_mnist(data: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of "train" or "test", from the collection's four files."""

    def read(kind: str, header: int) -> np.ndarray:
        path = data / f"{'train' if part == 'train' else 't10k'}-{kind}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def _unpacked(data: Path, folder: Path) -> Path:
    for part in ("train", "test"):
        images, labels = fashion_mnist(data, part)
        for number, label in enumerate(labels):
            if not (path := folder / part / str(label) / f"{number:05}.png").exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(images[number]).save(path)
    return folder
