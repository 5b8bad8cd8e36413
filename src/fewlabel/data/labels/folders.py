"""Which folders are classes, among those that tools and data sets leave."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Literal

from fewlabel.data.columns import SORTED_MANIFEST, plain
from fewlabel.data.images.kinds import is_hidden
from fewlabel.data.labels.values import means_unlabelled, restored
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say

Split = Literal["train", "val", "test"]

# As in train, Training, train2017, test_set and seg_test; but not in train_station.
_SPLIT = re.compile(
    r"(?:[a-z0-9]+[ _-])?(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|dev|eval)"
    r"|(?P<test>test(?:ing)?))[ _-]?(?:\d+|set|data|images)?"
)
_SELDOM_CLASSES = ("images", "annotations", "labels", "thumbnails", "previews", "test", "val")

_Folders = dict[str, dict[str, str]]  # each folder's images, by name, with their paths inside it


def classes_by_folder(
    paths: Mapping[str, str], source: Path, split: Split | None
) -> dict[str, str]:
    """The class of each image that has one. `paths` has their paths in `source`, by name.

    Classes are the top folders, below any that only wraps them. Of a data set that is divided into
    train, val and test, only `split` is read.
    """
    here = source
    while True:
        folders = _top_folders(paths, here)
        _refuse_sorted([here])
        classes = {name: own for name, own in folders.items() if not _is_no_class(name, folders)}
        inner = _split_to_read(classes, here, split) or _wrapper(classes)
        if inner is None:
            break
        paths, here = folders[inner], here / inner
    if here != source:
        say(f"Reading the class folders in {here}.")
    _mention_empty(here, folders)
    if others := sorted(folders.keys() - classes.keys()):
        say(f"The images in {some_of(others)} get no label: such a folder is no class.")
    _refuse_sorted(here / name for name in classes)
    for name, own in classes.items():
        if plain(name) in _SELDOM_CLASSES or (_split_of(name) and _subfolders(own)):
            raise InputError(
                f"The folder {here / name} may be a class, or another part of a data set. Give "
                "the folder that holds only classes or, if this is one, rename it."
            )
    return {image: name for name in classes for image in folders[name]}


def _refuse_sorted(folders: Iterable[Path]) -> None:
    """Nothing shows which of the links that stayed in place were checked."""
    for folder in folders:
        if os.path.exists(folder / SORTED_MANIFEST):  # noqa: PTH110 (never raises)
            raise InputError(
                f"{folder} was sorted by `predict`, so its folders are a model's predictions. Give "
                f"labels of your own or, once you have checked every image, delete "
                f"{SORTED_MANIFEST} from it."
            )


def _top_folders(paths: Mapping[str, str], here: Path) -> _Folders:
    if loose := [name for name, path in paths.items() if "/" not in path]:
        raise InputError(
            f"{here} should hold one folder for each class, but {some_of(loose, limit=3)} "
            "lie outside any. Move them into class folders."
        )
    folders: _Folders = defaultdict(dict)
    for name, path in paths.items():
        top, _, rest = path.partition("/")
        folders[top][name] = rest
    return dict(folders)


def _split_to_read(folders: _Folders, here: Path, wanted: Split | None) -> str | None:
    """The folder of the `wanted` split, or None if these folders are no splits."""
    splits = {name: split for name in folders if (split := _split_of(name))}
    kinds = set(splits.values())
    # One such name may be a class: train beside bus, or valid beside invalid. So may freight_train
    # and blood_test together, so among other folders the splits must hold folders themselves.
    are_nested = all(_subfolders(folders[name]) for name in splits if splits[name] == "train")
    if len(kinds) < 2 or not (len(splits) == len(folders) or ("train" in kinds and are_nested)):
        return None
    if wanted == "test" and "test" not in kinds:
        wanted = "val"
    found = [name for name in splits if splits[name] == wanted]
    if len(found) != 1:
        raise InputError(
            f"The folders {some_of(splits)} in {here} are splits of a data set, not classes. "
            f"Give one of them, such as {here / next(iter(splits))}."
        )
    say(f"{some_of(splits)} are splits, not classes: only {found[0]!r} gives these labels.")
    return found[0]


def _wrapper(folders: _Folders) -> str | None:
    """The only folder, if all its images are in further folders, of which some lie side by side."""
    if len(folders) != 1:
        return None
    ((name, paths),) = folders.items()
    parents = {path.rpartition("/")[0] for path in paths.values()}
    return name if len(parents) > 1 and "" not in parents else None


def _is_no_class(name: str, folders: _Folders) -> bool:
    """Whether a folder holds unlabelled images, or is a split of the classes beside it."""
    if means_unlabelled(name) or (name == "-1" and name in restored(folders)):
        return True
    return bool(_split_of(name) and _subfolders(folders[name]) & (folders.keys() - {name}))


def _split_of(name: str) -> str | None:
    match = _SPLIT.fullmatch(name.lower())
    return match.lastgroup if match else None


def _subfolders(paths: Mapping[str, str]) -> set[str]:
    return {path.partition("/")[0] for path in paths.values() if "/" in path}


def _mention_empty(here: Path, with_images: Iterable[str]) -> None:
    """Name the folders that would be classes if they held an image."""
    names = sorted(set(next(os.walk(here), ("", [], []))[1]).difference(with_images))
    empty = [name for name in names if not is_hidden(name)]
    if not empty:
        return
    files = (file for name in empty for *_, files in os.walk(here / name) for file in files)
    types = {Path(file).suffix.lower() for file in islice(files, 1000) if not is_hidden(file)}
    only = f", only files of type {some_of(sorted(types))}" if types else ""
    say(f"No class is made of {some_of(empty)} in {here}: found no images to read there{only}.")
