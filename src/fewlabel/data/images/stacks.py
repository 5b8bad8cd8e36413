"""One image from the slices of a stack, or from the frames of an animation."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from fewlabel.data.images.kinds import Stack
from fewlabel.data.images.raster import Raster, Values, on_white

MOST_SLICES = 10_000
_MOST_VALUES = 1 << 32  # in all slices together
_SUBFILE_TYPE = 254  # a TIFF tag
THUMBNAIL_OR_MASK = 0b101  # among that tag's bits


def projected(
    first: Raster, read_slice: Callable[[int], Values], count: int, stack: Stack
) -> Raster:
    """A raster like `first`, of each pixel's maximum or mean over the slices that have data there.

    Slices are read one at a time, so memory does not grow with their number.
    """
    if stack == "first" or count == 1:
        return first

    def read() -> Values:
        if count > MOST_SLICES or count * math.prod(first.shape) > _MOST_VALUES:
            raise ValueError(
                f"it is over the limit of {MOST_SLICES:,} slices and {_MOST_VALUES // 10**9} "
                "billion values for a projection: save a part of it"
            )
        slices = map(read_slice, range(count))
        result = next(slices).copy()
        if stack == "max":
            for values in slices:
                higher = (values > result) | ~first.is_data(result)
                np.copyto(result, values, where=higher & first.is_data(values))
            return result
        seen = first.is_data(result).astype(np.uint16)
        total = np.where(seen, result, 0).astype(np.float64)
        for values in slices:
            valid = first.is_data(values)
            np.add(total, values, out=total, where=valid)
            seen += valid
        total /= seen.clip(min=1)
        if result.dtype.kind != "f":
            total.round(out=total)
        np.copyto(result, total, where=seen > 0, casting="unsafe")
        return result

    return replace(first, read=read, slices=count)


def projected_frames(image: Image.Image, stack: Stack) -> Image.Image | Raster:
    """The projection of an 8-bit picture's frames, or the picture itself if it has only one."""
    # The other images in a phone's JPEG or HEIC file are previews, depth maps and the like.
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return image
    if image.format == "TIFF":
        size = image.size
        frames = [
            page.tell()
            for page in islice(ImageSequence.Iterator(image), MOST_SLICES + 1)
            if page.size == size and not page.getexif().get(_SUBFILE_TYPE, 0) & THUMBNAIL_OR_MASK
        ]
        image.seek(0)
    else:
        frames = list(range(min(getattr(image, "n_frames", 1), MOST_SLICES + 1)))
    if len(frames) < 2:
        return image

    def read_frame(number: int) -> Values:
        image.seek(frames[number])
        return np.asarray(on_white(ImageOps.exif_transpose(image)))[..., :3]

    first = Raster((image.height, image.width, 3), np.dtype(np.uint8), lambda: read_frame(0))
    return projected(first, read_frame, len(frames), stack)
