"""Finding the images in a folder, and telling one collection from another."""

import hashlib
import os
import random
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from fewlabel.errors import InputError
from fewlabel.progress import say

# HEIC is listed so that such files are reported as unreadable, not passed over in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".gif"),
    *(".pgm", ".ppm", ".heic", ".heif"),
)

# The name that we show and write (relative, with forward slashes), and the file it stands for.
Images = Mapping[str, Path]


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}. Give the folder that holds the images.")


def scan(folder: Path) -> dict[str, Path]:
    """Every image at any depth, sorted by name, with symbolic links resolved."""
    require_folder(folder)
    found: dict[str, Path] = {}

    def visit(here: Path, prefix: str, above: frozenset[Path]) -> None:
        if not os.access(here, os.R_OK | os.X_OK):
            say(f"Leaving out {here}: no permission to read it.")
            return
        for entry in list(os.scandir(here)):
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            path = Path(os.path.realpath(entry.path)) if entry.is_symlink() else here / entry.name
            if entry.is_dir():
                if path not in above | {here}:  # a link to an ancestor would never end
                    visit(path, f"{prefix}{entry.name}/", above | {here})
            elif entry.name.lower().endswith(EXTENSIONS):
                found[prefix + entry.name] = path

    visit(folder.resolve(), "", frozenset())
    if not found:
        raise InputError(
            f"Found no images in {folder} or below it. "
            "Give a folder of JPEG, PNG, TIFF, WebP, BMP, GIF or AVIF files."
        )
    return dict(sorted(found.items()))


def spread(images: Images, seed: int) -> dict[str, Path]:
    """Reorder so that any first part is an even sample, with each subfolder in proportion."""
    names = list(images)
    offset, golden_ratio = random.Random(seed).random(), (5**0.5 - 1) / 2
    order = sorted(range(len(names)), key=lambda index: (offset + index * golden_ratio) % 1)
    return {names[index]: images[names[index]] for index in order}


def first(images: Images, count: int) -> dict[str, Path]:
    return dict(islice(images.items(), count))


def fingerprint(images: Images) -> str:
    """Identify a collection by names, sizes and a sample of contents, wherever it is copied."""
    digest = hashlib.sha256()
    stride = max(1, len(images) // 32)
    for index, (name, path) in enumerate(images.items()):
        digest.update(os.fsencode(name))
        if os.access(path, os.R_OK):
            digest.update(b"%d" % path.stat().st_size)
            if index % stride == 0:
                with path.open("rb") as file:
                    digest.update(file.read(1 << 20))
    return digest.hexdigest()[:16]
