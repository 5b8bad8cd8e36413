"""The images in the TIFF files of microscopes, scanners and GIS programs, through tifffile."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import islice, product
from pathlib import Path, PureWindowsPath
from typing import IO, Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from fewlabel.data.images.kinds import Reading, is_dicom_start, require_within_limits
from fewlabel.data.images.raster import (
    MOST_SLICES,
    BandNote,
    Extra,
    Raster,
    Values,
    array_raster,
    projected,
    projection_for,
    with_notes,
)

Part = tuple[Values, Values]  # the rows and the columns to read, in ascending order

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_THUMBNAIL_OR_MASK = 0b101  # among the bits of a page's subfile type
_PREVIEWS = {"thumbnail", "label", "macro", "overview", "preview"}  # as scanners name them
_FEW_PAGES = 16  # which show whether a file has slices
_METRES = {"nm": 1e-9, "mm": 1e-3, "cm": 1e-2, "m": 1.0} | dict.fromkeys(
    ("µm", "μm", "um", "\\u00B5m", "micron", "microns"), 1e-6
)
# No microscope has larger pixels. Such a size comes from a screen's or a printer's dots per inch.
COARSEST_MICROSCOPE = 20e-6


@dataclass(frozen=True)
class TiffImage:
    """One image of a file. Its pages are its channels, its slices, or both."""

    tiff: Any
    pages: Sequence[Any]
    series: Any = None  # tifffile's, if the file says what its pages are
    ome: Element | None = None  # the OME-XML's `Pixels`
    has_other_pages: bool = False  # of other sizes, in a file that does not say what they are

    @property
    def page(self) -> Any:
        """The one whose tags stand for all."""
        return self.series.keyframe if self.series else self.pages[0]

    @property
    def is_plain(self) -> bool:
        """Whether its values are grey or RGB as they are decoded, with no palette or inks."""
        kind = self.page.photometric.name
        is_jpeg = kind == "YCBCR" and self.page.compression.name == "JPEG"
        return self.page.dtype is not None and (is_jpeg or kind[:3] in ("MIN", "RGB"))

    @property
    def is_one_page(self) -> bool:
        return self.planes()[0].size * self.page.imagedepth == 1 and not self.has_other_pages

    @property
    def pixel_metres(self) -> float | None:
        """The side of a pixel, as a microscope's file gives it."""
        unit: str | None
        if self.ome is not None:
            size, unit = self.ome.get("PhysicalSizeX", 0), self.ome.get("PhysicalSizeXUnit", "µm")
        else:
            pixels, length = self.page.tags.valueof("XResolution", (0, 0))
            size, unit = pixels and length / pixels, (self.tiff.imagej_metadata or {}).get("unit")
        metres = float(size) * _METRES.get(str(unit), 0)
        return metres if 0 < metres < COARSEST_MICROSCOPE else None

    def planes(self) -> tuple[Values, str]:
        """The pages' numbers [slices, channels], and the axes that the slices lie along."""
        depth = "Z" * (self.page.imagedepth > 1)
        if not self.series:
            is_several = len(self.pages) > 1 or self.has_other_pages
            return np.arange(len(self.pages))[:, None], "?" * is_several + depth
        shape, count = self.series.shape, self.series.size // self.page.size
        ends = (end for end in range(len(shape)) if math.prod(shape[:end]) == count)
        shape = shape[: next(ends)]
        axes, numbers = self.series.axes[: len(shape)], np.arange(count).reshape(shape)
        if "C" in axes and self.page.samplesperpixel == 1:
            numbers = np.moveaxis(numbers, axes.index("C"), -1).reshape(-1, shape[axes.index("C")])
        else:
            numbers = numbers.reshape(-1, 1)
        if self.series.is_multifile:  # a file stands for the slices that it has a part of
            is_own = np.array(
                [page is not None and page.parent is self.tiff for page in self.pages]
            )
            numbers = numbers[is_own[numbers].any(axis=1)]
        places = zip(axes, np.unravel_index(numbers[:, 0], shape) if shape else (), strict=True)
        return numbers, "".join(axis for axis, along in places if np.ptp(along)) + depth

    def raster(self, reading: Reading) -> Raster | None:
        """None for an 8-bit picture, which Pillow reads in more of its colour spaces."""
        page, series = self.page, self.series
        if not self.is_plain:
            return None
        if series and (
            set(series.axes) == set("QYX") or series.axes == "YXC"
        ):  # an array as it was
            raster = array_raster(series.shape, series.dtype, series.asarray)
            return self._with_tags(raster, reading)
        raster = self._assembled(self._page_reader(), page.imagelength, page.imagewidth, reading)
        is_coloured = page.samplesperpixel == 3 and not page.photometric.name.startswith("MIN")
        is_picture = page.bitspersample <= 8 and page.dtype.kind in "bu"
        is_picture &= raster.shape[2] == 1 or is_coloured
        if is_picture and (page.bitspersample < 8 or raster.slices == 1):
            # A picture's no-data stays the colour that it is.
            return replace(raster, no_data=None) if raster.is_described else None
        return raster

    def part(self, level: int, part: Part, reading: Reading) -> Raster:
        """Some pixels of a level of its pyramid. Only the tiles that hold them are read."""
        pages = self.series.levels[level].pages
        height, width = map(len, part)
        return self._assembled(lambda n: _from_tiles(pages[n], *part), height, width, reading)

    def _assembled(
        self, read_page: Callable[[int], Values], height: int, width: int, reading: Reading
    ) -> Raster:
        page, (numbers, axes) = self.page, self.planes()
        count = numbers.shape[1] * page.samplesperpixel
        require_within_limits(height, width, count * page.imagedepth, page.dtype.itemsize)
        read_page = lru_cache(maxsize=1)(read_page)  # a page may hold a whole volume

        def read_slice(number: int) -> Values:
            row, depth = divmod(number, page.imagedepth)
            stored = (
                read_page(int(each)).reshape(*page.shaped[:2], height, width, -1)[:, depth]
                for each in numbers[row]
            )  # each is [planes, H, W, samples]
            planes = [plane for each in stored for plane in each]
            values = np.concatenate(planes, axis=2) if planes[1:] else planes[0]
            if page.photometric.name == "MINISWHITE" and values.dtype.kind == "u":
                return 2**page.bitspersample - 1 - values
            return values

        first = Raster((height, width, count), page.dtype, lambda: read_slice(0), extra_band(page))
        first = replace(first, no_data=self._no_data)
        slices, stack = len(numbers) * page.imagedepth, projection_for(axes, reading)
        return self._with_tags(projected(first, read_slice, slices, stack), reading)

    def _page_reader(self) -> Callable[[int], Values]:
        if not (series := self.series):
            return lambda number: self.pages[number].asarray(maxworkers=1)
        if series.is_truncated:  # ImageJ describes only the first page of a large file
            mapped = cache(lambda: series.asarray(out="memmap").reshape(-1, self.page.size))
            return lambda number: mapped()[number]
        return lambda number: self.tiff.asarray(key=number, series=series, maxworkers=1)

    @property
    def _no_data(self) -> float | None:
        text = self.page.tags.valueof("GDAL_NODATA")
        return None if text is None else float(text.replace(",", "."))

    def _with_tags(self, raster: Raster, reading: Reading) -> Raster:
        turn = int(self.page.tags.valueof("Orientation", 1))
        raster = replace(raster, no_data=self._no_data, orientation=turn)
        return (
            with_notes(raster, self.band_notes(raster.shape[2])) if reading.calibrated else raster
        )

    def band_notes(self, count: int) -> list[BandNote]:
        """From OME-XML, from GDAL's tag, and from the file that GDAL keeps beside this one."""
        notes = [dict[str, str]() for _ in range(count)]
        if self.page.photometric.name in ("RGB", "YCBCR"):
            for note, colour in zip(notes, ("red", "green", "blue"), strict=False):
                note["colorinterp"] = colour
        if self.ome is not None and len(channels := self.ome.findall("{*}Channel")) == count:
            for note, channel in zip(notes, channels, strict=True):
                note["description"] = channel.get("Name", "")
        found = [
            (int(item.get("sample", 0)), item.get("role", ""), item.text)
            for item in _parsed(self.page.tags.valueof("GDAL_METADATA", "")).findall("*[@role]")
        ]
        beside = Path(f"{self.tiff.filehandle.path}.aux.xml")
        if self.tiff.filehandle.is_file and beside.is_file():
            bands = _parsed(beside.read_bytes()).findall("PAMRasterBand")
            found += [(int(b.get("band", 1)) - 1, e.tag.lower(), e.text) for b in bands for e in b]
        for number, kind, text in found:
            if number < count and text:
                notes[number][kind] = text
        return [
            BandNote(
                note.get("description"),
                note.get("colorinterp"),
                note.get("unittype"),
                float(note.get("scale", 1)),
                float(note.get("offset", 0)),
            )
            for note in notes
        ]


def is_tiff(start: bytes) -> bool:
    """By a file's first 132 bytes. Some DICOM files begin as a TIFF file does."""
    return start.startswith(_STARTS) and not is_dicom_start(start)


def has_several_pages(file: IO[bytes]) -> bool:
    """Whether a TIFF file's first page leads to another. tifffile would take ten times as long."""
    if not is_tiff(start := file.read(132)):
        return False
    order: Any = "little" if start.startswith(b"II") else "big"
    offset_size, count_size, tag_size = (8, 8, 20) if b"+" in start[:4] else (4, 2, 12)
    file.seek(int.from_bytes(start[offset_size : 2 * offset_size], order))
    file.seek(tag_size * int.from_bytes(file.read(count_size), order), 1)
    return any(file.read(offset_size))


def tiff_images(file: IO[bytes], *, all_slices: bool = False) -> list[TiffImage]:
    """The images that this file holds, without their thumbnails, labels and masks."""
    tiff, described = _open(file)
    every = tiff.series if tiff.is_ome or tiff.is_imagej or tiff.is_shaped else []
    # A loop that saves one slice after another makes a series of each.
    are_slices = not tiff.is_ome and every[1:] and all(s.size == s.keyframe.size for s in every)
    if every and not are_slices:
        ome = described if len(described) == len(every) else [None] * len(every)
        images = [TiffImage(tiff, s.pages, s, own) for s, own in zip(every, ome, strict=True)]
        return _without_previews(images)
    alike: dict[object, list[Any]] = {}
    for frame in islice(tiff.pages, MOST_SLICES + 1 if all_slices else _FEW_PAGES):
        page = frame.aspage()
        if not (alike and page.subfiletype & _THUMBNAIL_OR_MASK):
            alike.setdefault((page.shaped, page.dtype), []).append(page)
    first, *others = _without_previews([TiffImage(tiff, pages) for pages in alike.values()])
    return [replace(first, has_other_pages=bool(others))]


def tiff_image(file: IO[bytes], series: int | None, *, all_slices: bool = False) -> TiffImage:
    """The image of that number, or else the file's only one."""
    images = tiff_images(file, all_slices=all_slices)
    if series is None and images[1:]:
        raise ValueError(
            f"it holds {len(images)} images, which are told apart only in a folder: give its folder"
        )
    return images[series or 0]


def extra_band(page: Any) -> Extra:
    """What a TIFF page's band after the grey one, or after the colours, is."""
    extra: Extra = "band after colours" if page.photometric.name in ("RGB", "YCBCR") else "band"
    if page.samplesperpixel in (2, 4) and page.dtype.kind == "u" and len(page.extrasamples) == 1:
        kinds: dict[int, Extra] = {1: "premultiplied", 2: "alpha or band"}
        return kinds.get(page.extrasamples[0], extra)
    return extra


def _open(file: IO[bytes]) -> tuple[Any, Sequence[Element | None]]:
    """The file, and the OME-XML's `Pixels` of each of its images.

    Every file of an OME-TIFF set describes the whole experiment, so tifffile is shown only the
    images that have pixels in this one.
    """
    from tifffile import TiffFile

    file.seek(0)
    if not (tiff := TiffFile(file)).is_ome:
        return tiff, []
    root = _parsed(tiff.ome_metadata or "")
    claimed = root.get("UUID")
    if (link := root.find("{*}BinaryOnly")) is not None and tiff.filehandle.is_file:
        root = _description_in(Path(tiff.filehandle.dirname, _name(link.get("MetadataFile"))))
    names = {each.text: _name(each.get("FileName")) for each in root.findall(".//{*}TiffData/*")}
    guesses = [
        claimed,
        *(u for u, name in names.items() if name == tiff.filename or len(names) < 2),
    ]
    own = next((uuid for uuid in guesses if uuid in names), None)
    root.set("UUID", own or "")
    for image in root.findall("{*}Image"):
        if not any(d.findtext("{*}UUID", own) == own for d in image.findall(".//{*}TiffData")):
            root.remove(image)
    file.seek(0)
    if not (described := root.findall("{*}Image/{*}Pixels")):
        return TiffFile(file, is_ome=False, is_mmstack=False), []
    xml = ElementTree.tostring(root, encoding="unicode")
    return TiffFile(file, omexml=xml, is_mmstack=False), described


def _description_in(file: Path) -> Element:
    """The OME-XML that a set keeps in one of its TIFF files, or in a companion."""
    from tifffile import tiffcomment

    if not file.is_file():
        return Element("OME")
    return _parsed(file.read_bytes() if file.suffix == ".ome" else tiffcomment(file) or "")


def _name(path: str | None) -> str:
    return PureWindowsPath(path or "").name


def _parsed(xml: str | bytes) -> Element:
    """An empty element if the text is no XML, since the pixels may be sound all the same."""
    with suppress(ElementTree.ParseError):
        if xml:
            return ElementTree.fromstring(xml)
    return Element("OME")


def _without_previews(images: list[TiffImage]) -> list[TiffImage]:
    if len(images) == 1:
        return images
    largest = max(images, key=lambda each: each.page.imagewidth * each.page.imagelength)
    # Smaller pages after the first are a pyramid's levels. Others could be images of their own.
    most = 0.51 if largest is images[0] and not largest.series else 0.26

    def is_preview(image: TiffImage) -> bool:
        page, name = image.page, (image.series.name if image.series else "") or ""
        if (
            name.lower().removesuffix(" image") in _PREVIEWS
            or page.subfiletype & _THUMBNAIL_OR_MASK
        ):
            return True
        if not image.is_one_page or (image.pixel_metres or 0) == largest.pixel_metres:
            return False
        across = page.imagewidth / largest.page.imagewidth
        down = page.imagelength / largest.page.imagelength
        return across < most and math.isclose(across, down, rel_tol=0.05)

    return [image for image in images if not is_preview(image)] or images[:1]


def _from_tiles(page: Any, rows: Values, columns: Values) -> Values:
    """[planes, rows, columns, samples]. A tile that the file leaves out is zero."""
    tags, file = page.keyframe, page.parent.filehandle
    planes, _, height, width, samples = tags.shaped
    tall, wide = (tags.tilelength, tags.tilewidth) if tags.is_tiled else (tags.rowsperstrip, width)
    down, across = math.ceil(height / tall), math.ceil(width / wide)
    values = np.zeros((planes, len(rows), len(columns), samples), tags.dtype)
    for plane, row, column in product(range(planes), set(rows // tall), set(columns // wide)):
        number = int((plane * down + row) * across + column)
        if size := page.databytecounts[number]:
            file.seek(page.dataoffsets[number])
            stored = file.read(size)  # before `decode` is made, which moves in the file
            tile = tags.decode(stored, number, jpegtables=page.jpegtables)[0][0]
            ys = slice(*rows.searchsorted([row * tall, (row + 1) * tall]))
            xs = slice(*columns.searchsorted([column * wide, (column + 1) * wide]))
            values[plane, ys, xs] = tile[np.ix_(rows[ys] % tall, columns[xs] % wide)]
    return values
