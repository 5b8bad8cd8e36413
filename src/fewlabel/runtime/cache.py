"""The folder of decoded images and features: where it is, its limit, and emptying it."""

import os
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from fewlabel.errors import InputError
from fewlabel.runtime.files import SCRATCH, holding
from fewlabel.runtime.progress import say_once

_DEFAULT_LIMIT = "20GB"
_KEY = "[0-9a-f]" * 32  # the folder may hold a user's files too


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("FEWLABEL_CACHE") or base / "fewlabel").expanduser() / "images"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot keep a cache in {folder}: {error.strerror}. "
            "Set FEWLABEL_CACHE to a writable folder."
        ) from error
    return folder


def limit_bytes() -> int:
    text = os.environ.get("FEWLABEL_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError as error:
        raise InputError(
            f"FEWLABEL_CACHE_LIMIT={text} is not a size. Write 500GB, or 0 to cache nothing."
        ) from error


def collections() -> dict[Path, int]:
    """The files of pixels, features and indexes with their sizes, the most recently used first."""
    found = []
    for file in (
        f for kind in ("rgb", "features", "index") for f in cache_folder().glob(f"{_KEY}.{kind}")
    ):
        with suppress(FileNotFoundError):  # another run is making room
            found.append((file, file.stat()))
    return {file: status.st_size for file, status in sorted(found, key=lambda f: -f[1].st_mtime)}


def make_room(needed_bytes: int, *, growing: Path | None = None) -> bool:
    """Drop the least recently used files to fit a new one, or one that is `growing`.

    False, and nothing is dropped, if it would never fit or cannot be written.
    """
    folder, held = cache_folder(), collections()
    if not os.access(folder, os.W_OK):
        say_once(f"Nothing is added to the cache, since {folder} cannot be written.")
        return False
    _remove_abandoned()
    room = min(limit_bytes(), (shutil.disk_usage(folder).free + sum(held.values())) // 2)
    needed_bytes += held.pop(growing, 0) if growing else 0
    if needed_bytes > room:
        return False
    for file, size in held.items():
        needed_bytes += size
        if needed_bytes > room:
            drop(file)
    return True


def clear() -> None:
    """A run under way keeps the file that it has open, and decodes again if it is resumed."""
    for file in collections():
        drop(file)
    _remove_abandoned()


def filling(file: Path, *, wait: bool = True) -> AbstractContextManager[None]:
    """Held while a collection is decoded, to tell its half-written files from abandoned ones."""
    return holding(cache_folder() / f"{file.stem}.lock", wait=wait)


def _remove_abandoned() -> None:
    for file in list(cache_folder().glob(f"{SCRATCH}*/{_KEY}.*")):
        with suppress(Timeout), filling(file, wait=False):
            shutil.rmtree(file.parent, ignore_errors=True)


def drop(file: Path) -> None:
    """Delete a file of pixels with its index, or one of features with its journal."""
    for suffix in (".json", ".features-journal", file.suffix):
        with suppress(OSError):  # it is gone, or it is open and this is Windows
            file.with_suffix(suffix).unlink()


def mark_used(file: Path) -> None:
    """The least recently used files are dropped first. A read-only cache still serves."""
    with suppress(OSError):
        os.utime(file)
