"""The feature store on disk: a SQLite file in the cache for each encoder and preprocessing.

SQLite adds rows without rewriting the file, survives a kill, and lets commands share it.
The files only save time, so no failure here ends a command.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from fewlabel.data.images.origins import Images, file_of, stamp
from fewlabel.errors import InputError, first_line
from fewlabel.runtime.cache import cache_folder, make_room, mark_used
from fewlabel.runtime.progress import say_once

LAYOUT = 3  # part of each file's name: raise it when decoding, pooling or the table changes
_TABLE = "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, vector BLOB)"
_SELECT = "SELECT vector FROM features WHERE image = ?"
_INSERT = "INSERT OR REPLACE INTO features VALUES (?, ?)"


def image_keys(images: Images, variant: Callable[[str], str] | None = None) -> dict[str, bytes]:
    """A key for each image that changes when it does. Images in memory have none.

    `variant` describes, from an image's name, what is done to it before it is read.
    """
    texts = {
        name: stamp(origin) + (variant(name) if variant else "")
        for name, origin in images.items()
        if file_of(origin)
    }
    return {name: hashlib.sha256(os.fsencode(text)).digest()[:16] for name, text in texts.items()}


def load(key: str, images: Mapping[str, bytes]) -> dict[str, Tensor]:
    """The stored features [D] of those images, given with their keys, that have them."""
    found = {}
    with _optional(key):
        if images and _file(key).exists():
            mark_used(_file(key))
            with closing(_connect(key)) as connection, connection:
                connection.execute("BEGIN")  # one lock for all the look-ups
                for name, image in images.items():
                    for (vector,) in connection.execute(_SELECT, (image,)):
                        found[name] = torch.frombuffer(bytearray(vector), dtype=torch.float32)
    return found


def save(key: str, features: Mapping[bytes, Tensor]) -> None:
    """Add features, by image key, if the cache has room."""
    rows = [(image, vector.numpy().tobytes()) for image, vector in features.items()]
    with _optional(key):
        if rows and make_room(sum(len(vector) for _, vector in rows), growing=_file(key)):
            with closing(_connect(key)) as connection, connection:
                connection.executemany(_INSERT, rows)


def _file(key: str) -> Path:
    return cache_folder() / f"{key}.features"


def _connect(key: str) -> sqlite3.Connection:
    connection = sqlite3.connect(_file(key))
    connection.execute("PRAGMA page_size = 16384")  # several vectors fit a page, with little waste
    connection.execute(_TABLE)
    return connection


@contextmanager
def _optional(key: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError, InputError) as error:  # full, read-only or busy
        say_once(f"Features are not cached this time: {first_line(error)}")
    except sqlite3.DatabaseError:  # damaged
        with suppress(OSError):
            _file(key).unlink()
