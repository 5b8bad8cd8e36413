"""How much ground, or tissue, each window speaks for."""

from fewlabel.data.images.origins import Images
from fewlabel.data.scenes.grid import by_grid
from fewlabel.data.scenes.placement import pixel_area


def areas(images: Images) -> list[float] | None:
    """Each window's cell, in square metres or, unless every scene has a scale, in pixels.

    None unless all the images are windows.
    """
    grids = by_grid(images)
    if sum(map(len, grids.values())) < len(images):
        return None
    units = {grid: pixel_area(grid.scene) or 0.0 for grid in grids}
    if not all(units.values()):
        units = dict.fromkeys(grids, 1.0)
    found = {}
    for grid, windows in grids.items():
        for name, window in windows.items():
            left, top, right, bottom = grid.cell(window)
            found[name] = (right - left) * (bottom - top) * units[grid]
    return [found[name] for name in images]
