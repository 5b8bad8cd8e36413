"""Rows of a label file that name a window, or a whole scene and so all its windows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fewlabel.data.images.origins import Images
from fewlabel.data.labels.matching import Matcher
from fewlabel.data.labels.sheets import Row
from fewlabel.data.scenes.grid import by_grid, tiling_of

_WINDOW = re.compile(r"#x=\d+,y=\d+,size=(\d+)\s*$")


def with_scenes_spread(
    rows: Sequence[Row], images: Images, *, folder: Path | None, beside: Path
) -> Sequence[Row]:
    """A scene's row becomes one for each of its windows that has no row of its own.

    Those that have one are still in the scene's group.
    """
    if not (grids := {grid.name: (grid, own) for grid, own in by_grid(images).items()}):
        return rows
    scenes = {name: grid.scene.source for name, (grid, _) in grids.items()}
    whole = {name: origin for name, origin in images.items() if not _WINDOW.search(name)}
    paths = [_WINDOW.sub("", row.path) for row in rows]
    matcher = Matcher(scenes | whole, paths, folder=folder, beside=beside)
    own, of_scenes = [], list[Row]()
    for row, path in zip(rows, paths, strict=True):
        if len(found := matcher.find(path)) != 1 or found[0] not in grids:
            own.append(row)
        elif place := _WINDOW.search(row.path):
            own.append(replace(row, path=found[0] + place[0].strip()))
        else:
            grid, windows = grids[found[0]]
            group = row.group or grid.scene.digest.hex()
            of_scenes += [replace(row, path=name, group=group) for name in windows]
    named, groups = {row.path for row in own}, {row.path: row.group for row in of_scenes}
    own = [replace(row, group=row.group or groups.get(row.path, "")) for row in own]
    return [*own, *(row for row in of_scenes if row.path not in named)]


def scene_groups(images: Images) -> dict[str, str]:
    """For windows that have their scene's label, which makes them one piece of evidence."""
    return {name: grid.scene.digest.hex() for grid, own in by_grid(images).items() for name in own}


def window_advice(path: str, images: Images) -> str:
    """Why a window that a row names is not among the images. A blank if it names none."""
    if not (place := _WINDOW.search(path)):
        return ""
    if not (tiling := tiling_of(images)):
        return (
            f"It is a window: add --tile {place[1]}, or the --tile, --stride and --magnification "
            "that it was labelled with."
        )
    return (
        f"It is empty, or was not cut with {' '.join(tiling.flags())}. Give the --tile, --stride "
        "and --magnification that it was labelled with, or remove such rows."
    )
