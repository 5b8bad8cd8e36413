"""What every kind of large image can do."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.images.kinds import MOST_FILE_BYTES, Stack
from fewlabel.data.images.origins import Origin, Window, content
from fewlabel.data.images.raster import Raster, Values

_PIECES, _PIECE_BYTES = 64, 1 << 16  # of a file, that its digest covers


@dataclass(frozen=True)
class Scene(ABC):
    source: Origin
    stamp: str  # so that no open file or decoded picture outlives a change to the source
    width: int
    height: int
    # Of a slide, if its file says:
    magnification: float | None = field(default=None, kw_only=True)
    pixel_metres: float | None = field(default=None, kw_only=True)
    # The corner of the part that was scanned, from which QuPath counts its coordinates.
    bounds_origin: tuple[int, int] = field(default=(0, 0), kw_only=True)

    least_content: ClassVar[float] = 0.5  # the share of a window; one with less is skipped
    emptiness: ClassVar[str] = "no data"

    @abstractmethod
    def read(self, window: Window, stack: Stack) -> Raster | Values:
        """The window in its `shape`: a raster, or 8-bit RGB pixels [H, W, 3]."""

    @abstractmethod
    def may_have_gaps(self) -> bool:
        """Whether `content` is worth asking for."""

    @abstractmethod
    def content(self, window: Window) -> NDArray[np.bool_]:
        """Which pixels [H, W] of the window show something."""

    def whole(self, longest: int) -> Window:
        """All of it, shrunk if an edge is longer than `longest`."""
        scale = min(1.0, longest / max(self.width, self.height))
        return Window(self, 0, 0, self.width, self.height, scale)

    @cached_property
    def digest(self) -> bytes:
        """Of the source's bytes, or of pieces from all through a large file."""
        if not isinstance(self.source, Path):
            return hashlib.sha256(content(self.source, MOST_FILE_BYTES)).digest()
        size = self.source.stat().st_size
        digest = hashlib.sha256(b"%d" % size)
        with self.source.open("rb") as file:
            for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
                file.seek(start)
                digest.update(file.read(_PIECE_BYTES))
        return digest.digest()


@dataclass(frozen=True)
class Unreadable(Scene):
    """Stands for a file that gives no windows, so that it is reported as other images are."""

    reason: str

    def read(self, window: Window, stack: Stack) -> Raster | Values:
        raise ValueError(self.reason)

    def may_have_gaps(self) -> bool:
        return False

    def content(self, window: Window) -> NDArray[np.bool_]:
        raise ValueError(self.reason)
