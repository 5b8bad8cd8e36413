"""Training images at one size, wherever their pixels are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.images.decode import Pixels

UNLABELLED = -1

Numbers = NDArray[np.int64]


class ImageSource(ABC):
    def __init__(self, labels: Numbers) -> None:
        self.labels = labels  # [N] class numbers, or UNLABELLED
        self.unreadable: dict[str, str] = {}  # files found so while reading, with the reason

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, rows: Numbers) -> tuple[Pixels, Numbers]:
        """The pixels [n, S, S, C], and the originals' heights and widths [n, 2]."""

    def expect(self, now: Numbers, soon: Numbers) -> None:  # noqa: B027
        """A hint of the rows that this step and the next will read."""


class DecodedImages(ImageSource):
    def __init__(self, pixels: Pixels, shapes: Numbers, labels: Numbers | None = None) -> None:
        super().__init__(np.full(len(pixels), UNLABELLED) if labels is None else labels)
        self.pixels, self.shapes = pixels, shapes

    def read(self, rows: Numbers) -> tuple[Pixels, Numbers]:
        return self.pixels[rows], self.shapes[rows]


def class_numbers(names: Iterable[str], numbers: Mapping[str, int] | None) -> Numbers:
    return np.array([(numbers or {}).get(name, UNLABELLED) for name in names], dtype=np.int64)
