"""Writing files whole or not at all, and reading our versioned JSON."""

import json
import os
import shutil
import socket
import sys
import time
import tomllib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING, Any

import psutil
from filelock import FileLock, SoftFileLease

from fewlabel.errors import FewlabelError, InputError, first_line

if TYPE_CHECKING:
    from torch import Tensor


SCRATCH = ".fewlabel-partial-"
_ABANDONED_SECONDS = 3600  # untouched, for a writer that cannot be asked whether it lives
_LEASE_SECONDS = 20.0


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for the block, named for its process. Killed writers' ones are removed."""
    this_machine = f"{SCRATCH}{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"
    for other in parent.glob(f"{SCRATCH}*"):
        with suppress(OSError):  # its writer may just have finished
            if _is_abandoned(other, this_machine):
                shutil.rmtree(other)
    with TemporaryDirectory(prefix=f"{this_machine}{os.getpid()}-", dir=parent) as folder:
        yield Path(folder)


def _is_abandoned(folder: Path, this_machine: str) -> bool:
    process = folder.name.removeprefix(this_machine).partition("-")[0]
    if process.isdecimal():
        return not psutil.pid_exists(int(process))
    touched = max(each.stat().st_mtime for each in (folder, *folder.iterdir()))
    return time.time() - touched > _ABANDONED_SECONDS


@contextmanager
def atomic(path: Path, *, mode: int | None = None) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, so that it also catches the temporary file that safetensors writes.
    with scratch_folder(path.parent) as folder:
        scratch = folder / path.name
        scratch.touch()
        mode = mode or scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors replaces the file with one only its owner can read
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)


def require_apart(folder: Path, source: Path, *, option: str) -> None:
    """Refuse an output folder that lies in the input, or holds it."""
    here, there = folder.resolve(), source.resolve()
    if here.is_relative_to(there) or there.is_relative_to(here):
        raise InputError(f"{option} {folder} overlaps {source}. Choose a folder beside it.")


def remove_scratch(folder: Path) -> None:
    """Remove what killed writers left, where nobody else can be writing."""
    for scratch in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def holding(lock: Path, *, wait: bool) -> Iterator[None]:
    """Raises filelock's Timeout if another holds it. A dead process's lock never stays in the way.

    The system frees it. Where a file system has no locks, the holder renews a lease instead, and
    one that is seen to go unrenewed is taken over, even from another machine.
    """
    if not _has_locks(lock.parent):
        patience = -1 if wait else 1.5 * _LEASE_SECONDS
        with SoftFileLease(lock, lease_duration=_LEASE_SECONDS, timeout=patience):
            yield
        return
    with FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file
                lock.unlink()


def _has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=folder) as trial:
        try:
            fcntl.flock(trial, fcntl.LOCK_EX)
        except OSError:  # as on some network file systems
            return False
    return True


def write_tensors(
    path: Path, tensors: dict[str, "Tensor"], metadata: dict[str, str] | None = None
) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        with atomic(path) as scratch:
            save_file(tensors, scratch, metadata)
    except (SafetensorError, OSError) as error:
        raise FewlabelError(
            f"Cannot write {path}: {first_line(error)}. What was saved before is whole. "
            "Make room on that disk, and run the same command again."
        ) from error


def write_json(path: Path, content: Mapping[str, Any], *, version: int) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_json(path: Path, *, version: int) -> dict[str, Any]:
    """Read what `write_json` wrote, refusing a format newer than `version`."""
    try:
        content = json.loads(path.read_bytes())
        newer = content.pop("format_version") > version
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged or was not written by fewlabel. Restore it, or use another folder."
        ) from error
    if newer:
        raise InputError(f"{path} was written by a newer fewlabel. Upgrade fewlabel to open it.")
    return content


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {first_line(error)}. Correct it.") from error


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the closest of its parents that exists."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether `path` is one of these files, even through a link or in another case of its name."""
    return path.exists() and any(file.exists() and file.samefile(path) for file in files)


def require_writable(path: Path, *, option: str = "--out") -> None:
    """Refuse a place that we could not write to, before the work rather than after it."""
    folder = nearest_existing(path.absolute().parent)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in {folder}: it is not a writable folder. Change {option}.")


def require_new_file(path: Path, *, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out the name of a file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Add --overwrite, or choose another --out.")
    require_writable(path)
