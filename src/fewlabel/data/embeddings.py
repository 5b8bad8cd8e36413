"""Embeddings that the user already has, which `fit`, `suggest` and `predict` take for images."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from fewlabel.data.columns import LABEL_NAMES, VAGUE_NAMES, plain
from fewlabel.data.frames import columns_of, find_path_column, is_frame, is_series, key_columns
from fewlabel.data.images.kinds import is_image, is_npz
from fewlabel.data.images.origins import Collection, Embedding, Images, InMemory, first_embedding
from fewlabel.errors import InputError, first_line, some_of
from fewlabel.results import Embeddings
from fewlabel.runtime.progress import track

_VECTOR_NAMES = ("embedding", "embeddings")  # of a frame's column that has a vector in each cell
_NO_FEATURES = (*LABEL_NAMES, *VAGUE_NAMES, "group", "y")
_FEWEST_BESIDE_PATHS = 16  # columns of floats; fewer are taken for notes on the images
_BLOCK = 4096  # rows that are checked at once


@dataclass(frozen=True, eq=False)
class Rows(Mapping[str, Embedding]):
    """Embeddings by name. There may be millions, so each is made only when it is asked for."""

    held: InMemory  # the array [N, D]
    places: dict[str, int]
    have_paths: bool
    columns: tuple[str, ...] | None

    def __getitem__(self, name: str) -> Embedding:
        return Embedding(self.held, self.places[name], self.have_paths, self.columns)

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True)
class _Table:
    rows: Any
    paths: Any = None
    columns: tuple[str, ...] | None = None


def holds_embeddings(source: Collection) -> bool:
    """Whether this is a table of numbers. Elsewhere, a 2-D array is one grey image."""
    if isinstance(source, Path):
        if source.suffix.lower() == ".npy" and source.is_file():
            return bool(mapped(source).ndim == 2)
        return is_npz(source)
    items = source.items
    if is_frame(items):
        has_paths = any(
            isinstance(own[0], str) and is_image(own[0])
            for own in columns_of(items[:1]).values()
            if own
        )
        enough = _FEWEST_BESIDE_PATHS if has_paths else 2
        return bool(_vector_column(items)) or len(_feature_columns(items)) >= enough
    if isinstance(items, Embeddings) or hasattr(items, "toarray"):
        return True
    if not (isinstance(items, list | tuple | Mapping) or hasattr(items, "dtype")):
        return False
    rows = items.values() if isinstance(items, Mapping) else items
    return bool(getattr(items, "ndim", 1)) and _is_vector(next(iter(rows), None))


def read_embeddings(source: Collection, path_column: str | None) -> Rows:
    """Each row, by the path of its image if that is given, and otherwise by its place."""
    try:
        table = (
            _from_file(source) if isinstance(source, Path) else _given(source.items, path_column)
        )
        with np.errstate(over="ignore"):  # no copy is made of what PyTorch can use as it is
            vectors = np.require(table.rows, np.float32, ["C", "A", "W", "E"])
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, BadZipFile) as error:
        raise InputError(
            f"Cannot read embeddings from {source} ({first_line(error)}). Give a row of numbers "
            "for each image, all of one length, and any paths as a list of text."
        ) from error
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"The embeddings have the shape {list(vectors.shape)}. Give [N, D].")
    keys = range(len(vectors)) if table.paths is None else table.paths
    names = [os.fsdecode(key) if isinstance(key, bytes) else str(key) for key in keys]
    places = {name: row for row, name in enumerate(names)}
    if not len(vectors) == len(names) == len(places):
        raise InputError(
            f"Give each of the {len(vectors):,} embeddings a path of its own, or none."
        )
    if broken := [names[row] for row in _not_finite(vectors)]:
        raise InputError(f"The embeddings {some_of(broken)} hold NaN or infinity. Drop those rows.")
    return Rows(InMemory(vectors), places, table.paths is not None, table.columns)


def _not_finite(vectors: NDArray[np.float32]) -> Iterator[int]:
    with track("Reading") as update:
        for start in range(0, len(vectors), _BLOCK):
            block = vectors[start : start + _BLOCK]
            yield from (start + np.flatnonzero(~np.isfinite(block).all(axis=1))).tolist()
            update(start + len(block), len(vectors))


def require_labels_apart(images: Images, labels: Collection, label_column: str | None) -> None:
    """Refuse a frame of embeddings in which the labels are one of the features."""
    embedding = first_embedding(images)
    name = label_column or getattr(getattr(labels, "items", None), "name", None)
    if embedding and str(name) in (embedding.columns or ()):
        raise InputError(f"The labels' column {name!r} is among the embeddings. Drop it from them.")


def mapped(file: Path, mode: Literal["r", "c"] = "r") -> Any:
    """A .npy file's array, which is not read until it is used."""
    try:
        return np.load(file, mmap_mode=mode, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{file} is not an array of numbers ({first_line(error)}). Save it with numpy.save."
        ) from error


def _from_file(file: Path) -> _Table:
    if file.suffix.lower() == ".npy":
        return _Table(mapped(file, "c"))  # as if writable, which PyTorch asks for
    with file.open("rb") as opened, np.lib.npyio.NpzFile(opened) as arrays:
        if "embeddings" not in arrays:
            raise InputError(
                f"{file} has the arrays {some_of(arrays)}. Save them as `fewlabel embed` does: "
                "numpy.savez(file, embeddings=..., paths=...)."
            )
        return _Table(arrays["embeddings"], arrays.get("paths"))


def _given(items: Any, path_column: str | None) -> _Table:
    if isinstance(items, Embeddings):
        return _Table(items.embeddings, items.paths)
    if isinstance(items, Mapping):
        return _Table([*map(_numbers, items.values())], [*items])
    if is_series(items):
        rows, *index = columns_of(items).values()
        return _Table([*map(_numbers, rows)], index[0] if index else None)
    if is_frame(items):
        return _from_frame(items, path_column)
    if isinstance(items, list | tuple) or items.dtype == object:
        return _Table([*map(_numbers, items)])
    return _Table(_numbers(items))


def _from_frame(frame: Any, path_column: str | None) -> _Table:
    vectors = _vector_column(frame)
    features = [] if vectors else _feature_columns(frame)
    # One of the features stays, since a frame of Polars with no column has no rows.
    others = columns_of(frame[[name for name in frame.columns if name not in features[1:]]])
    texts = {name: own for name, own in others.items() if own and isinstance(own[0], str)}
    key = find_path_column(others, path_column)
    paths = others[key] if key is not None else next((texts[n] for n in key_columns(texts)), None)
    if vectors:
        return _Table([*map(_numbers, others[vectors])], paths)
    return _Table(frame[features].to_numpy(), paths, tuple(map(str, features)))


def _vector_column(frame: Any) -> str | None:
    return next((name for name in _VECTOR_NAMES if name in frame.columns), None)


def _feature_columns(frame: Any) -> list[Any]:
    kinds = zip(frame.columns, frame.dtypes, strict=True)
    floats = (name for name, kind in kinds if str(kind).lower().startswith("float"))
    return [name for name in floats if plain(str(name)) not in _NO_FEATURES]


def _numbers(values: Any) -> Any:
    if hasattr(values, "detach"):  # a tensor, which may have a gradient, a GPU or 16 bits
        return values.detach().float().cpu().numpy()
    return values.toarray() if hasattr(values, "toarray") else values


def _is_vector(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return len(item) > 1 and isinstance(item[0], Real)
    return len(getattr(item, "shape", ())) == 1 and len(item) > 1
