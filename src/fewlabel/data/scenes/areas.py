"""How much ground, or tissue, each window speaks for."""

import numpy as np

from fewlabel.data.images.ground import pixel_areas
from fewlabel.data.images.origins import Images
from fewlabel.data.scenes.grid import by_grid
from fewlabel.data.scenes.placement import placement_of


def areas(images: Images) -> list[float] | None:
    """Each window's cell, in square metres or, if no scene has a scale, in the pixels read.

    None unless all the images are windows.
    """
    grids = by_grid(images)
    if sum(map(len, grids.values())) < len(images):
        return None
    known = [grid.scene.pixel_metres / grid.scale for grid in grids if grid.scene.pixel_metres]
    usual = float(np.median(known)) if known else 1.0  # the side of a pixel that is read
    found: dict[str, float] = {}
    for grid, windows in grids.items():
        cells = np.array([grid.cell(window) for window in windows.values()], dtype=np.float64)
        sizes = (cells[:, 2:] - cells[:, :2]).prod(axis=1)
        pixel_area = (grid.scene.pixel_metres or usual * grid.scale) ** 2
        sizes *= pixel_area
        if grid.scene.pixel_metres and (placement := placement_of(grid.scene)).is_on_earth:
            # Pixels that are measured in degrees shrink towards the poles.
            centres = (cells[:, :2] + cells[:, 2:]) / 2
            on_ground = pixel_areas(centres, placement.transform, placement.crs)
            sizes *= np.nan_to_num(on_ground / pixel_area, nan=0, posinf=0).round(3)
        found |= dict(zip(windows, sizes.tolist(), strict=True))
    return [found[name] for name in images]
