"""Training images, decoded once into a memory-mapped file that later runs reuse."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewlabel.data.decode import Pixels, decode_each, decode_whole, none_readable
from fewlabel.data.scan import Images
from fewlabel.errors import InputError
from fewlabel.files import atomic
from fewlabel.progress import track

LIMIT_BYTES = 20 << 30
UNLABELLED = -1
_LAYOUT = 1  # part of the key: raise it when decoding changes


@dataclass(frozen=True)
class DecodedImages:
    pixels: Pixels  # [N, S, S, C]
    shapes: NDArray[np.int64]  # [N, 2] height and width of the originals
    labels: NDArray[np.int64] | None = None  # [N] class numbers, or UNLABELLED

    def __len__(self) -> int:
        return len(self.pixels)

    def batch(self, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor, Tensor]:
        """The pixels, shapes and labels of these rows."""
        labels = np.full(len(rows), UNLABELLED) if self.labels is None else self.labels[rows]
        pixels, shapes = self.pixels[rows], self.shapes[rows]
        return torch.from_numpy(pixels), torch.from_numpy(shapes), torch.from_numpy(labels)


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("FEWLABEL_CACHE") or base / "fewlabel") / "images"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot keep decoded images in {folder}: {error.strerror}. "
            "Set FEWLABEL_CACHE to a writable folder."
        ) from error
    return folder


def capacity(side: int) -> int:
    """How many images of this size fit in half of the cache's free disk."""
    return shutil.disk_usage(cache_folder()).free // 2 // (side * side * 3)


def decode_once(
    images: Images, *, side: int, skipped: dict[str, str], numbers: Mapping[str, int] | None = None
) -> DecodedImages:
    """The readable images at `side` pixels, with any class `numbers`; others go to `skipped`."""
    index_file = cache_folder() / f"{_key(images, side)}.json"
    pixel_file = index_file.with_suffix(".rgb")
    if not (index_file.exists() and pixel_file.exists()):
        _make_room(len(images) * side * side * 3)
        _fill(images, side, pixel_file, index_file)
    pixel_file.touch()
    index = json.loads(index_file.read_bytes())
    skipped.update(index["skipped"])
    shapes = np.array(index["shapes"], dtype=np.int64)
    pixels = np.memmap(pixel_file, np.uint8, "r", shape=(len(shapes), side, side, 3))
    labels = [(numbers or {}).get(n, UNLABELLED) for n in images if n not in index["skipped"]]
    return DecodedImages(pixels, shapes, np.array(labels, dtype=np.int64))


def _key(images: Images, side: int) -> str:
    digest = hashlib.sha256(f"{_LAYOUT} {side}".encode())
    for name, path in images.items():
        digest.update(os.fsencode(f"{name}\0{path}\0"))
        with suppress(OSError):  # a file that is gone is reported when it is decoded
            status = path.stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_mode}".encode())
    return digest.hexdigest()[:32]


def _fill(images: Images, side: int, pixel_file: Path, index_file: Path) -> None:
    shapes: list[tuple[int, int]] = []
    skipped: dict[str, str] = {}
    with atomic(pixel_file) as scratch, scratch.open("wb") as file, track("Decoding") as update:
        for _, decoded in decode_each(images, partial(decode_whole, side=side), skipped):
            file.write(decoded.pixels.tobytes())
            shapes.append(decoded.shape)
            update(len(shapes) + len(skipped), len(images))
        if not shapes:
            raise none_readable(images, skipped)
    with atomic(index_file) as scratch:
        scratch.write_text(json.dumps({"shapes": shapes, "skipped": skipped}))


def _make_room(needed_bytes: int) -> None:
    """Drop the least recently used collections until the new one fits under the limit."""
    entries = [(file.stat(), file) for file in cache_folder().glob("*.rgb")]
    total = needed_bytes
    for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > LIMIT_BYTES:
            file.with_suffix(".json").unlink(missing_ok=True)
            file.unlink(missing_ok=True)
