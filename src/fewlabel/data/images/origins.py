"""Where an image is kept: a file, a part of an archive, an item in memory, or a scene's window."""

from __future__ import annotations

import hashlib
import io
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol
from uuid import uuid4

from fewlabel.data.images.kinds import MOST_FILE_BYTES, Reading

if TYPE_CHECKING:  # NumPy is slow to import, and the command line needs none to parse its options
    import numpy as np
    from numpy.typing import NDArray

    from fewlabel.data.images.raster import Raster, Values

_PIECES, _PIECE_BYTES = 64, 1 << 16  # of a large file, that its digest covers
_ONE_READER = threading.Lock()  # a caller's Dataset need not be safe among threads


@dataclass(frozen=True, eq=False)
class InMemory:
    """Images or labels in the caller's memory: an array, a list or a Dataset."""

    items: Any = field(repr=False)

    def __str__(self) -> str:
        return f"the given {type(self.items).__name__}"


Collection = Path | InMemory


class Member(ABC):
    """An image file inside an archive."""

    archive: Path
    size: int

    @abstractmethod
    def read(self) -> bytes: ...


@dataclass(frozen=True)
class Series:
    """One image of a TIFF file that holds several, such as the positions on a plate."""

    file: Path
    number: int


@dataclass(frozen=True, slots=True)
class Item:
    held: InMemory
    index: int

    def image(self) -> Any:
        with _ONE_READER:
            item = self.held.items[self.index]
        if isinstance(item, Mapping):
            return next(item[key] for key in ("image", "img", "pixel_values", *item) if key in item)
        return item[0] if isinstance(item, tuple | list) else item


@dataclass(frozen=True, slots=True)
class Embedding(Item):
    """A row of features that the caller already has, in place of an image."""

    has_path: bool  # whether it is named by its image's path, or else by its place
    columns: tuple[str, ...] | None  # of the frame that its numbers came from


@dataclass(frozen=True)
class Scene(ABC):
    """A large image, whose parts are read on demand."""

    source: Origin
    stamp: str  # so that no open file or decoded picture outlives a change to the source
    width: int
    height: int
    is_placed: bool = field(default=False, kw_only=True)  # whether its file may say where it lies
    pixel_metres: float | None = field(default=None, kw_only=True)  # a pixel's side, if it says
    is_slide: bool = field(default=False, kw_only=True)  # whether it shows tissue on glass
    magnification: float | None = field(default=None, kw_only=True)
    # The corner of the part of a slide that was scanned, from which QuPath counts its coordinates.
    bounds_origin: tuple[int, int] = field(default=(0, 0), kw_only=True)

    @property
    def emptiness(self) -> str:
        return "empty glass" if self.is_slide else "no data"

    @abstractmethod
    def read(self, window: Window, reading: Reading) -> Raster | Values:
        """A raster, or 8-bit RGB pixels [H, W, 3], in the window's `shape`.

        One that a grid cut may come at another size, since decoding resizes it anyway.
        """

    def may_have_gaps(self) -> bool:
        """Whether the file can mark pixels as holding no data."""
        return False

    def data_mask(self, window: Window) -> NDArray[np.bool_] | bool:
        """The pixels [H, W] that have data, if the file keeps a mask apart from its bands."""
        return True

    def whole(self, longest: int) -> Window:
        """All of it, shrunk if an edge is longer than `longest`."""
        scale = min(1.0, longest / max(self.width, self.height))
        return Window(self, 0, 0, self.width, self.height, scale)

    @cached_property
    def digest(self) -> bytes:
        """Of the source's bytes, or of pieces from all through a large file."""
        if isinstance(self.source, Path):
            return _sampled_digest(self.source)
        return hashlib.sha256(content(self.source, MOST_FILE_BYTES)).digest()


class NamedGrid(Protocol):
    """What a window knows of the grid that cut it."""

    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True)
class Window:
    """A part of a large image, in that scene's own pixels."""

    scene: Scene
    x: int
    y: int
    width: int
    height: int
    scale: float = 1.0  # pixels that are read, for each of the scene's
    grid: NamedGrid | None = field(default=None, compare=False, repr=False)  # if it was cut by one

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of what is read."""
        return max(1, round(self.height * self.scale)), max(1, round(self.width * self.scale))

    @property
    def place(self) -> str:
        return f"#{self.x},{self.y},{self.width},{self.height},{self.scale}"

    def __str__(self) -> str:
        return f"{self.scene.source}{self.place}"


Origin = Path | Member | Series | Item | Window
# The name that we show and write (relative, with forward slashes), and the image it stands for.
Images = Mapping[str, Origin]


def first_embedding(images: Images) -> Embedding | None:
    """The first of them if they are embeddings. All have its length and columns."""
    origin = next(iter(images.values()), None)
    return origin if isinstance(origin, Embedding) else None


def are_embeddings(images: Images) -> bool:
    return first_embedding(images) is not None


def open_file(origin: Path | Member | Series) -> IO[bytes]:
    if isinstance(origin, Series):
        return open_file(origin.file)
    if isinstance(origin, Member):
        return io.BytesIO(origin.read())
    if not stat.S_ISREG(origin.stat().st_mode):  # opening a pipe would wait for ever
        raise OSError("it is a pipe, socket, device or folder, not a file")
    return origin.open("rb")


def size_of(origin: Origin) -> int | None:
    """Bytes in its file; 0 for an item or a window, and None if it cannot be read."""
    if isinstance(origin, Series):
        return size_of(origin.file)
    if isinstance(origin, Path):
        return origin.stat().st_size if os.access(origin, os.R_OK) else None
    return origin.size if isinstance(origin, Member) else 0


def content(origin: Origin, limit: int) -> bytes:
    """The first `limit` bytes of a file, or a digest of another image. Empty if unreadable."""
    try:
        if isinstance(origin, Window):
            return origin.scene.digest + origin.place.encode()
        if isinstance(origin, Series):
            return b"%d" % origin.number + _sampled_digest(origin.file)
        if isinstance(origin, Item):
            import numpy as np

            return hashlib.sha256(np.asarray(origin.image()).tobytes()).digest()
        with open_file(origin) as file:
            # `read` allocates as many bytes as it is asked for, however short the file.
            return file.read(min(limit, size_of(origin) or 0))
    except Exception:  # a Dataset may raise anything; decoding names the image and the reason
        return b""


def file_of(origin: Origin) -> Path | None:
    """The file that holds the image, unless it is in memory."""
    if isinstance(origin, Window):
        return file_of(origin.scene.source)
    if isinstance(origin, Item):
        return None
    if isinstance(origin, Series):
        return origin.file
    return origin.archive if isinstance(origin, Member) else origin


def stamp(origin: Origin) -> str:
    """Text that changes when the image does, found without reading it."""
    if isinstance(origin, Window):
        return origin.scene.stamp + origin.place
    if (file := file_of(origin)) is None:
        return uuid4().hex  # nothing tells whether it did
    try:
        status = file.stat()
    except OSError:  # a file that is gone is reported when it is decoded
        return str(origin)
    beside = Path(f"{file}.aux.xml")  # in which GDAL may keep the bands' names and scale
    notes = stamp(beside) if file.suffix.lower() in (".tif", ".tiff") and beside.exists() else ""
    # Copying and renaming may keep the size and mtime. They change the ctime or, on Windows,
    # the file's number.
    numbers = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return f"{origin}\0{numbers}{notes}"


def _sampled_digest(path: Path) -> bytes:
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
            file.seek(start)
            digest.update(file.read(_PIECE_BYTES))
    return digest.digest()
