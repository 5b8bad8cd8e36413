"""The rows of labels that a caller holds: in a list, a mapping, a series or a data frame."""

import json
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewlabel.data.columns import FOLDER_NAMES, Columns, plain
from fewlabel.data.frames import (
    columns_of,
    find_path_column,
    is_frame,
    is_missing,
    is_series,
    key_columns,
)
from fewlabel.data.images.origins import Collection, Embedding, Images, InMemory, Item
from fewlabel.data.labels.matching import Matcher, composed
from fewlabel.data.labels.sheets import NoHeader, Row, require_few_rows, rows_of_table
from fewlabel.errors import InputError, some_of

_KEYS_TRIED = 200


def label_text(value: object) -> str:
    """The class that a label in Python stands for. It is blank for an unlabelled image."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        raise InputError(
            "Give one class for each image: a name or a number, not a vector. For several, use "
            "fewlabel.fit with multi_label=True."
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if is_missing(value) or value != value or value == -1:
        return ""
    return composed(str(value).strip())


def rows_in_memory(
    source: InMemory, images: Images, folder: Collection, columns: Columns
) -> list[Row]:
    """The rows that have a label, numbered from 0."""
    items = source.items
    has_order = not isinstance(folder, Path) or folder.suffix.lower() in (".npy", ".npz")
    if is_frame(items):
        return _from_frame(source, images, columns, has_order=has_order)
    if isinstance(items, Mapping):
        pairs = list(items.items())
    elif is_series(items) and _is_indexed_by_path(items, images, has_order=has_order):
        pairs = list(zip(items.index, items, strict=True))
    else:
        labels = [*items] if isinstance(items, Iterable) else []
        pairs = list(zip(_names(images, len(labels), has_order=has_order), labels, strict=True))
    labels, syntax = [label for _, label in pairs], columns.syntax
    if syntax.is_exclusive:
        names = [[label_text(label)] for label in labels]
    else:
        cells = enumerate(_cells_of_several(labels))
        names = [syntax.names_in(cell, f"{source}, item {n}") for n, cell in cells]
    return [Row(n, str(path), own) for n, (path, _) in enumerate(pairs) for own in names[n] if own]


def _cells_of_several(labels: list[Any]) -> list[str]:
    """Each label is a cell's text, a list of classes, or a row of 0 and 1 as scikit-learn's are."""
    labels = [each.tolist() if hasattr(each, "tolist") else each for each in labels]
    rows = [[*map(label_text, each)] for each in labels if isinstance(each, list | tuple)]
    marks = {mark for row in rows for mark in row}
    widths = {*map(len, rows)}
    if len(widths) != 1 or min(widths) < 2 or not marks <= {"", "0", "1", "False", "True"}:
        return [*map(_cell, labels)]
    if any("" in row and any(row) for row in rows):
        raise InputError(
            "A row of labels is only partly filled in. Give each class a 0 or 1 or, for an "
            "unlabelled image, give them all -1."
        )

    def cell(row: Any) -> str:
        is_known = isinstance(row, list | tuple) and label_text(row[0])
        return _cell([at for at, mark in enumerate(row) if mark]) if is_known else ""

    return [*map(cell, labels)]


def _names(images: Images, count: int, *, has_order: bool) -> list[str]:
    """The images' names, for `count` labels that are given in their order."""
    if not has_order:
        raise InputError(
            "A folder's images have no order. Give labels as {path: label}, or as a frame with "
            "the columns path and label."
        )
    if count != len(images):
        raise InputError(
            f"Give one label for each of the {len(images):,} images, with None or -1 where "
            "there is none."
        )
    return list(images)


def _is_indexed_by_path(series: Any, images: Images, *, has_order: bool) -> bool:
    _, *index = columns_of(series).values()
    return bool(index) and (not has_order or _are_names_of(images, index[0]))


def _are_names_of(images: Images, keys: list[Any]) -> bool:
    """Whether most of these keys mean one image each. If not, rows go by their order."""
    texts = [*map(str, keys)]
    if not _have_paths(images) or len(set(texts)) < len(texts) / 2:
        return False
    matcher = Matcher(images, texts, folder=None, beside=Path())
    sample = texts[:_KEYS_TRIED]
    return sum(bool(matcher.find(text)) for text in sample) > len(sample) / 2


def _from_frame(
    source: InMemory, images: Images, columns: Columns, *, has_order: bool
) -> list[Row]:
    require_few_rows(source, len(source.items))
    table = columns_of(source.items)
    given = list(table)
    path = find_path_column(table, columns.path)
    if path is None:  # names without their extension, perhaps
        keys = [n for n in key_columns(table) if not has_order or _are_names_of(images, table[n])]
        path = next(iter(keys), None)
    paths = table.pop(path) if path is not None else []
    if path is None or (has_order and not _have_paths(images)):
        paths = _names(images, len(source.items), has_order=has_order)
    if has_order and all(str(path) in images for path in paths):  # so they need no folder
        folders = set(FOLDER_NAMES) - {plain(columns.label or "")}
        table = {name: own for name, own in table.items() if plain(name) not in folders}
    if len(source.items.columns) == 1 and table and not columns.label:
        columns = replace(columns, label=next(iter(table)))
    cells = zip(paths, *table.values(), strict=True)
    lines = [(-1, ["path", *table]), *((n, [*map(_cell, row)]) for n, row in enumerate(cells))]
    try:
        return rows_of_table(lambda: [iter(lines)], source, replace(columns, path="path"))
    except NoHeader as error:
        raise InputError(
            f"The frame has no column {columns.label or 'label'!r}; it has "
            f"{some_of(given, limit=9)}. Name the one with the classes as label_column."
        ) from error


def _have_paths(images: Images) -> bool:
    origin = next(iter(images.values()))
    return origin.has_path if isinstance(origin, Embedding) else not isinstance(origin, Item)


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple | Set) or getattr(value, "ndim", 0) == 1:
        return json.dumps([str(each) for each in value])
    return "" if getattr(value, "ndim", 0) else label_text(value)  # it may be an image
