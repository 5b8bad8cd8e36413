"""Training images, decoded once into a memory-mapped file that later runs reuse."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.data.images.decode import decode_each, decode_whole, none_readable
from fewlabel.data.images.origins import Images, file_of, stamp
from fewlabel.data.images.source import DecodedImages, class_numbers
from fewlabel.runtime.cache import cache_folder, drop, filling, make_room, mark_used
from fewlabel.runtime.files import atomic
from fewlabel.runtime.progress import track

_LAYOUT = 3  # part of the key: raise it when decoding changes


def decode_once(
    images: Images,
    *,
    side: int,
    skipped: dict[str, str],
    numbers: Mapping[str, int] | None = None,
    bands: Bands = PICTURES,
) -> DecodedImages | None:
    """The readable images at `side` pixels, with any class `numbers`; others go to `skipped`.

    None if the cache has no room for them.
    """
    index_file = cache_folder() / f"{_key(images, side, bands)}.json"
    pixel_file = index_file.with_suffix(".rgb")

    def is_there() -> bool:
        return index_file.exists() and pixel_file.exists()

    if not is_there():
        if not make_room(len(images) * bands.decoded_bytes(side)):
            return None
        with filling(pixel_file):  # waits for a run that is decoding the same images
            if not is_there():
                _fill(images, side, bands, pixel_file, index_file)
    mark_used(pixel_file)
    index = json.loads(index_file.read_bytes())
    skipped.update(index["skipped"])
    kept = {name: path for name, path in images.items() if name not in index["skipped"]}
    shapes = np.array(index["shapes"], dtype=np.int64)
    shape = (len(shapes), side, side, bands.channels)
    pixels = np.memmap(pixel_file, bands.pixel_type, "r", shape=shape)
    if not file_of(next(iter(images.values()))):  # no later run could recognise them
        drop(pixel_file)
    return DecodedImages(pixels, shapes, class_numbers(kept, numbers))


def _key(images: Images, side: int, bands: Bands) -> str:
    stamps = (f"{name}\0{stamp(origin)}" for name, origin in images.items())
    text = "\0".join([f"{_LAYOUT} {side} {bands.model_dump_json()}", *stamps])
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _fill(images: Images, side: int, bands: Bands, pixel_file: Path, index_file: Path) -> None:
    decode = partial(decode_whole, side=side, bands=bands)
    shapes: list[tuple[int, int]] = []
    skipped: dict[str, str] = {}
    with atomic(pixel_file) as scratch, scratch.open("wb") as file, track("Decoding") as update:
        for _, decoded in decode_each(images, decode, skipped):
            file.write(decoded.pixels.tobytes())
            shapes.append(decoded.shape)
            update(len(shapes) + len(skipped), len(images))
        if not shapes:
            raise none_readable(images, skipped)
    with atomic(index_file) as scratch:
        scratch.write_text(json.dumps({"shapes": shapes, "skipped": skipped}))
