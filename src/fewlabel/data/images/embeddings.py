"""Embeddings that the user already has, which `fit`, `suggest` and `predict` take for images."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fewlabel.data.frames import columns_of, find_path_column, is_frame
from fewlabel.data.images.origins import Collection, Embedding, InMemory
from fewlabel.errors import InputError, first_line, some_of
from fewlabel.results import Embeddings

_COLUMNS = ("embedding", "embeddings")  # of a frame that has a vector in each cell


def holds_embeddings(source: Collection) -> bool:
    """Whether this is a table of numbers. Elsewhere, a 2-D array is one grey image."""
    if isinstance(source, Path):
        if source.suffix.lower() == ".npy" and source.is_file():
            return bool(mapped(source).ndim == 2)
        return source.suffix.lower() == ".npz" and source.is_file()
    items = source.items
    if is_frame(items):
        is_float = ["float" in str(kind).lower() for kind in items.dtypes]
        return any(name in _COLUMNS for name in items.columns) or (
            all(is_float) and len(is_float) > 1
        )
    if isinstance(items, list | tuple):
        return bool(items) and _is_vector(items[0])
    return isinstance(items, Embeddings) or (
        getattr(items, "ndim", 0) == 2 and _is_vector(items[0])
    )


def read_embeddings(source: Collection, path_column: str | None) -> dict[str, Embedding]:
    """Each row, by the path of its image if that is given, and otherwise by its place."""
    try:
        rows, paths = (
            _from_file(source) if isinstance(source, Path) else _given(source.items, path_column)
        )
        with np.errstate(over="ignore"):
            vectors = np.array(rows, dtype=np.float32)
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, BadZipFile) as error:
        raise InputError(
            f"Cannot read embeddings from {source} ({first_line(error)}). Give a row of numbers "
            "for each image, all of one length, and any paths as text."
        ) from error
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"The embeddings have the shape {list(vectors.shape)}. Give [N, D].")
    names = [str(each) for each in (range(len(vectors)) if paths is None else paths)]
    if not len(vectors) == len(names) == len(set(names)):
        raise InputError(
            f"Give each of the {len(vectors):,} embeddings a path of its own, or none."
        )
    if broken := [names[row] for row in np.flatnonzero(~np.isfinite(vectors).all(axis=1))]:
        raise InputError(f"The embeddings {some_of(broken)} hold NaN or infinity. Drop those rows.")
    held = InMemory(vectors)
    return {name: Embedding(held, row, paths is not None) for row, name in enumerate(names)}


def mapped(file: Path) -> Any:
    """A .npy file's array, which is not read until it is used."""
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{file} is not an array of numbers ({first_line(error)}). Save it with numpy.save."
        ) from error


def _from_file(file: Path) -> tuple[Any, Any]:
    if file.suffix.lower() == ".npy":
        return mapped(file), None
    with file.open("rb") as opened, np.lib.npyio.NpzFile(opened) as arrays:
        if "embeddings" not in arrays:
            raise InputError(
                f"{file} has the arrays {some_of(arrays)}. Save them as `fewlabel embed` does: "
                "numpy.savez(file, embeddings=..., paths=...)."
            )
        return arrays["embeddings"], arrays.get("paths")


def _given(items: Any, path_column: str | None) -> tuple[Any, Any]:
    if isinstance(items, Embeddings):
        return items.embeddings, items.paths
    if hasattr(items, "detach"):  # a tensor, which may have a gradient, a GPU or 16 bits
        return items.detach().float().cpu().numpy(), None
    if not is_frame(items):
        return items, None
    name = next((name for name in _COLUMNS if name in items.columns), None)
    columns = columns_of(items if name else items[list(items.columns[:1])])
    path = find_path_column(columns, path_column)
    return columns[name] if name else items.to_numpy(), None if path is None else columns[path]


def _is_vector(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and isinstance(item[0], int | float)
    return getattr(item, "ndim", 0) == 1 and len(item) > 1
