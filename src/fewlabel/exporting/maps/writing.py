"""Which map files a collection gets, checked before the work, and writing them."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from fewlabel.data.images.origins import Collection, Images, are_embeddings, file_of
from fewlabel.data.images.preview import Viewer
from fewlabel.data.scenes.grid import Grid, by_grid
from fewlabel.data.scenes.placement import placement_of
from fewlabel.errors import InputError
from fewlabel.exporting.maps.answers import Cell, SceneAnswers, legend_for
from fewlabel.exporting.maps.to_geojson import write_geojson
from fewlabel.exporting.maps.to_geotiff import write_geotiff
from fewlabel.exporting.maps.to_picture import write_picture
from fewlabel.results import Predictions
from fewlabel.runtime.files import is_among, require_writable
from fewlabel.runtime.process_group import on_first


@on_first
def require_mappable(file: Path, source: Collection, images: Images, *, overwrite: bool) -> None:
    if are_embeddings(images):
        raise InputError("IMAGES holds embeddings, and --map needs the scene itself. Use --out.")
    inputs = set(filter(None, map(file_of, images.values())))
    for grid, own in _files(file, list(by_grid(images))).items():
        if is_among(own, inputs):
            raise InputError(f"--map would replace {own}, one of the images. Choose another file.")
        if own.is_dir():
            raise InputError(f"{own} is a folder. Give --map the name of a file.")
        if own.exists() and not overwrite:
            raise InputError(f"{own} already exists. Add --overwrite, or choose another --map.")
        require_writable(own, option="--map")
        if _is_geojson(file):
            placement_of(grid.scene).require_transform(grid.name)
    is_inside = isinstance(source, Path) and file.resolve().is_relative_to(source.resolve())
    if is_inside and not _is_geojson(file):
        raise InputError(
            f"{file} would lie in {source}, and count as one of its images from then on. Give "
            "--map a file outside it."
        )


@on_first
def write_maps(
    file: Path, images: Images, predictions: Predictions, classes: Sequence[str], viewer: Viewer
) -> list[str]:
    """Returns the files. A scene with no readable window gets none."""
    grids, legend = by_grid(images), legend_for(classes, predictions.labels)
    rows = zip(predictions.labels, predictions.confidences, predictions.unfamiliar, strict=True)
    by_name, written = dict(zip(predictions.paths, rows, strict=True)), []
    for grid, own in _files(file, list(grids)).items():
        cells = [Cell(n, window, *by_name[n]) for n, window in grids[grid].items() if n in by_name]
        if not cells:
            continue
        answers = SceneAnswers(grid, cells, legend)
        if _is_geojson(file):
            write_geojson(own, answers)
        elif file.suffix.lower() == ".png":
            write_picture(own, answers, viewer)
        else:
            write_geotiff(own, answers)
        written.append(str(own))
    return written


def _files(file: Path, grids: list[Grid]) -> dict[Grid, Path]:
    """One scene's map is `file`. Several scenes' maps have their names added to it."""
    if len(grids) == 1:
        return {grids[0]: file}
    files, taken = {}, set[str]()
    for grid in grids:
        scene = PurePosixPath(grid.name)
        stem = name = "-".join([file.stem, *scene.parent.parts, scene.stem]).replace("/", "")
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}-{number}"
        taken.add(name.casefold())
        files[grid] = file.with_name(name + file.suffix)
    return files


def _is_geojson(file: Path) -> bool:
    return file.suffix.lower() == ".geojson"
