"""Training images that are decoded whenever they are needed, for want of room to keep them."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from fewlabel.data.images.bands import PICTURES, Bands
from fewlabel.data.images.decode import (
    THREADS,
    Decoded,
    Pixels,
    decode_each,
    decode_whole,
    decoded_or_reason,
)
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import ImageSource, Numbers
from fewlabel.errors import TrainingError
from fewlabel.runtime.progress import track

_MOST_UNREADABLE = 200  # in a row; more means that the disk is gone, not that files are damaged


class StreamedImages(ImageSource):
    """The next readable image stands in for an unreadable one, so that batches keep their size."""

    def __init__(self, images: Images, side: int, labels: Numbers, bands: Bands = PICTURES) -> None:
        super().__init__(labels)
        self._images, self._names, self._side = images, list(images), side
        self._bands = bands
        self._pool = ThreadPoolExecutor(THREADS)
        self._coming: dict[int, Future[Decoded]] = {}

    def read(self, rows: Numbers) -> tuple[Pixels, Numbers]:
        decoded = [job.result() for job in [self._job(row) for row in rows.tolist()]]
        return np.stack([each.pixels for each in decoded]), np.array([d.shape for d in decoded])

    def expect(self, now: Numbers, soon: Numbers) -> None:
        self._coming = {row: self._job(row) for row in dict.fromkeys(now.tolist() + soon.tolist())}

    def _job(self, row: int) -> Future[Decoded]:
        return self._coming.get(row) or self._pool.submit(self._decode, row)

    def _decode(self, row: int) -> Decoded:
        decode = partial(decode_whole, side=self._side, bands=self._bands)
        for turn in range(_MOST_UNREADABLE):
            name = self._names[(row + turn) % len(self)]
            outcome = decoded_or_reason(decode, self._images[name])
            if isinstance(outcome, Decoded):
                return outcome
            self.unreadable[name] = outcome
        raise TrainingError(
            f"{_MOST_UNREADABLE} images in a row cannot be read; for example {name!r}: {outcome}. "
            "Make them readable from every machine, and run the same command again."
        )


def readable(
    images: Images, bands: Bands, skipped: dict[str, str], *, deadline: float = math.inf
) -> Images:
    """The images that can be decoded, of those that were tried before the monotonic `deadline`."""
    found = {}
    with track("Checking images") as update:
        for name, _ in decode_each(images, partial(decode_whole, side=8, bands=bands), skipped):
            found[name] = images[name]
            update(len(found), len(images))
            if time.monotonic() > deadline:
                break
    return found
