"""Choosing the reader for a large image, by what its file holds."""

from pathlib import Path
from typing import Any

from fewlabel.data.images.array_files import extra_band
from fewlabel.data.images.kinds import is_slide
from fewlabel.data.images.opening import is_tiff
from fewlabel.data.images.origins import Origin, open_file, stamp
from fewlabel.data.scenes.pictures import open_picture
from fewlabel.data.scenes.placement import has_sidecar
from fewlabel.data.scenes.rasters import RasterScene, open_dataset
from fewlabel.data.scenes.scene import Scene
from fewlabel.data.scenes.slides import open_slide

_JPEG_2000 = b"\0\0\0\x0cjP  "


def open_scene(source: Origin) -> Scene:
    """Only its header is read."""
    import tifffile

    if not isinstance(source, Path):
        return open_picture(source)
    with open_file(source) as file:
        start = file.read(132)
        if is_slide(source.name):
            return open_slide(source)
        if start.startswith(_JPEG_2000):
            with open_dataset(source) as dataset:
                return RasterScene(source, stamp(source), dataset.width, dataset.height)
        if not is_tiff(start):
            return open_picture(source)
        file.seek(0)
        tiff = tifffile.TiffFile(file)
        page = tiff.pages.first
        if _is_slide(tiff) and not has_sidecar(source):
            return open_slide(source)
        if not _is_plain(tiff):
            return open_picture(source)
        size = page.imagewidth, page.imagelength
        return RasterScene(source, stamp(source), *size, extra_band(page))


def _is_slide(tiff: Any) -> bool:
    """Whether a scanner wrote it, or it is a pyramid of colour tiles with no place on Earth."""
    if tiff.is_svs or tiff.is_philips or tiff.is_bif or tiff.is_ndpi or tiff.is_scn:
        return True
    page = tiff.pages.first
    is_colour = page.samplesperpixel == 3 and page.bitspersample == 8
    return is_colour and page.is_tiled and not page.is_geotiff and tiff.series[0].is_pyramidal


def _is_plain(tiff: Any) -> bool:
    """Whether GDAL sees the image that we do: it knows no stacks, channel pages or orientation."""
    page = tiff.pages.first
    if page.photometric.name not in ("MINISBLACK", "RGB", "YCBCR") or page.bitspersample < 8:
        return False
    is_upright = page.tags.valueof("Orientation", 1) == 1
    return is_upright and (page.is_geotiff or tiff.series[0].size == page.size)
