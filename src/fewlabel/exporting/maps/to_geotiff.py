"""A map for a GIS: a band of classes and one of unfamiliar windows, on the scene's own pixels."""

import json
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from fewlabel.data.scenes.placement import placement_of
from fewlabel.exporting.maps.answers import NO_ANSWER, SceneAnswers
from fewlabel.runtime.files import atomic
from fewlabel.runtime.progress import track

_BLOCK = 512


def write_geotiff(file: Path, answers: SceneAnswers) -> None:
    import rasterio

    scene, placement = answers.grid.scene, placement_of(answers.grid.scene)
    names = [label or NO_ANSWER for label in answers.legend]
    profile = {
        "driver": "GTiff",
        "width": scene.width,
        "height": scene.height,
        "count": 2,
        "photometric": "palette",
        "dtype": np.min_scalar_type(len(names)),
        "nodata": 0,
        "crs": placement.crs,
        "transform": placement.transform,
        **placement.control,
        "tiled": True,
        "blockxsize": _BLOCK,
        "blockysize": _BLOCK,
        "compress": "deflate",
        "zlevel": 1,
        "bigtiff": "if_safer",
    }
    with atomic(file) as scratch, warnings.catch_warnings(), track("Writing the map") as update:
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        scratch.unlink()  # rasterio would try to open it
        with rasterio.open(scratch, "w", **profile) as dataset:
            dataset.write_colormap(1, dict(enumerate([(0, 0, 0, 0), *answers.legend.values()])))
            dataset.update_tags(classes=json.dumps(dict(enumerate(names, start=1))))
            dataset.set_band_description(1, "class")
            dataset.set_band_description(2, "unfamiliar")
            for top in range(0, scene.height, _BLOCK):
                bottom = min(top + _BLOCK, scene.height)
                values = answers.values_at(np.arange(scene.width), np.arange(top, bottom))
                dataset.write(values, window=((top, bottom), (0, scene.width)))
                update(bottom, scene.height)
    _write_names(file.with_name(f"{file.name}.aux.xml"), names)


def _write_names(file: Path, names: list[str]) -> None:
    """A TIFF has no place for its values' names, so GDAL and QGIS look for them beside it."""
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in ("", *names):
        ElementTree.SubElement(categories, "Category").text = name
    with atomic(file) as scratch:
        ElementTree.ElementTree(root).write(scratch, encoding="utf-8")
