"""A folder of links for each predicted class. The images themselves stay where they are."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fewlabel.data.images.kinds import is_hidden
from fewlabel.data.images.origins import Collection, Images
from fewlabel.errors import InputError
from fewlabel.results import Predictions
from fewlabel.runtime.files import require_writable
from fewlabel.runtime.process_group import on_first

_UNSURE = "_unsure"
_MARK = ".fewlabel-sorted"  # which tells these links from a user's own
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')  # on any of the usual systems
_LONGEST_BYTES = 240


def require_sortable(folder: Path, source: Collection, images: Images, *, overwrite: bool) -> None:
    if not all(isinstance(origin, Path) for origin in images.values()):
        raise InputError("--sort-into links to files, and these images are none. Use --out.")
    if isinstance(source, Path):
        here, there = folder.resolve(), source.resolve()
        if here.is_relative_to(there) or there.is_relative_to(here):
            raise InputError(f"--sort-into {folder} overlaps {source}. Choose a folder beside it.")
    require_writable(folder / _MARK)
    if not (held := _contents(folder)):
        return
    if not (folder / _MARK).exists() or not all(p.is_symlink() or p.is_dir() for p in held):
        raise InputError(f"{folder} holds files of your own. Give --sort-into a new folder.")
    if not overwrite:
        raise InputError(f"{folder} already has links. Add --overwrite, or choose another folder.")


@on_first
def sort_into(folder: Path, images: Images, predictions: Predictions) -> None:
    for earlier in reversed(_contents(folder)):
        if earlier.is_symlink():
            earlier.unlink()
        elif earlier.is_dir() and not any(earlier.iterdir()):
            earlier.rmdir()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    classes = _file_names(sorted(set(predictions.labels) - {""}), taken=[_UNSURE]) | {"": _UNSURE}
    names = _file_names(predictions.paths)
    for path, label in zip(predictions.paths, predictions.labels, strict=True):
        origin = images[path]
        assert isinstance(origin, Path)
        (folder / classes[label]).mkdir(exist_ok=True)
        (folder / classes[label] / names[path]).symlink_to(origin)


def _contents(folder: Path) -> list[Path]:
    """Each folder before what it holds. Links are not followed."""
    return [
        Path(parent, name)
        for parent, folders, files in os.walk(folder)
        for name in (*folders, *files)
        if not is_hidden(name)
    ]


def _file_names(texts: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """For each, a name without slashes that no other has, even in another case."""
    names, used = {}, set(taken)
    for text in texts:
        safe = _UNSAFE.sub("_", os.fsencode(text)[-_LONGEST_BYTES:].decode(errors="ignore")) or "_"
        name, number = safe, 1
        while name.casefold() in used:
            number += 1
            name = f"{Path(safe).stem} ({number}){Path(safe).suffix}"
        used.add(name.casefold())
        names[text] = name
    return names
