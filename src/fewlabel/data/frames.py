"""The frames and series of pandas and Polars, known by their methods: neither is imported."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fewlabel.data.columns import PATH_NAMES, VAGUE_NAMES, plain
from fewlabel.data.images.kinds import is_image
from fewlabel.errors import InputError, some_of


def is_frame(items: object) -> bool:
    return hasattr(items, "to_dict") and hasattr(type(items), "columns")


def is_series(items: object) -> bool:
    return hasattr(type(items), "to_list") and not is_frame(items)


def columns_of(table: Any) -> dict[str, list[Any]]:
    """Each column's values in row order. A series is one column, named label.

    An index of pandas that holds text comes last, since it may hold the paths.
    """
    if is_series(table):
        columns = {"label": table.to_list()}
    elif len(set(map(str, table.columns))) < len(table.columns):
        raise InputError(f"The frame's columns {some_of(table.columns)} repeat a name. Rename one.")
    else:
        columns = {str(name): table[name].to_list() for name in table.columns}
    index: Any = getattr(table, "index", None)
    if is_series(index) and all(map(_is_path, index)):
        columns.setdefault(str(index.name or ""), index.to_list())
    return columns


def find_path_column(columns: Mapping[str, Sequence[Any]], asked: str | None) -> str | None:
    """The column that was asked for; or else one of image files, by preference of a usual name."""
    names = {plain(name): name for name in columns}
    if asked and plain(asked) not in names:
        raise InputError(
            f"The frame has no column {asked!r}; it has {some_of(columns, limit=9)}. "
            "Give one of those as path_column."
        )
    if asked:
        return names[plain(asked)]
    files = [
        name
        for name, values in columns.items()
        if any(_is_path(value) and is_image(str(value)) for value in values)
    ]
    usual = [names[name] for name in PATH_NAMES if names.get(name) in files]
    if not usual and len(files) > 1:
        raise InputError(
            f"The frame's columns {some_of(files)} could each hold the images. "
            "Give that column alone or, with labels, name it as path_column."
        )
    return next(iter(usual or files), None)


def key_columns(columns: Mapping[str, Sequence[Any]]) -> list[str]:
    """Those whose names suggest that they name the images, the likeliest first."""
    names = {plain(name): name for name in columns}
    return [names[name] for name in (*PATH_NAMES, *VAGUE_NAMES) if name in names]


def images_in(table: Any, path_column: str | None) -> list[Any]:
    """The paths or images that a series holds, or a frame's column of them."""
    if is_series(table):
        # Polars would turn arrays into nested lists, and lose their type.
        return (
            list(table.to_numpy())
            if hasattr(table.dtype, "inner")
            else _without_gaps(table.to_list())
        )
    columns = columns_of(table)
    usual = (name for name in columns if plain(name) in PATH_NAMES)
    name = find_path_column(columns, path_column) or next(usual, "")
    if name not in columns:
        raise InputError(
            f"The frame has no column of image paths; it has {some_of(columns, limit=9)}. "
            "Name that column 'path', or give it alone."
        )
    return _without_gaps(columns[name])


def _without_gaps(images: list[Any]) -> list[Any]:
    """The same list. A list of paths in which some are missing is refused."""
    gaps = [row for row, image in enumerate(images) if is_missing(image)]
    if gaps and any(map(_is_path, images)):
        raise InputError(
            f"The column of images is empty in row {gaps[0]}, counted from 0. Drop such rows."
        )
    return images


def is_missing(value: object) -> bool:
    """Whether this is None, NaN, or pandas's NA or NaT."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
