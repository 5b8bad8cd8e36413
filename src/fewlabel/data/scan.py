"""Finding a collection's images."""

import os
import random
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from fewlabel.data.embeddings import holds_embeddings, mapped, read_embeddings
from fewlabel.data.frames import images_in, is_frame, is_series
from fewlabel.data.images.archives import members
from fewlabel.data.images.kinds import (
    is_archive,
    is_dicom_file,
    is_hidden,
    is_image,
    is_npz,
    is_only_a_scene,
    mention_unsupported,
    require_images,
)
from fewlabel.data.images.masks import without_masks
from fewlabel.data.images.origins import (
    Collection,
    Images,
    InMemory,
    Item,
    Origin,
    Series,
    are_embeddings,
    open_file,
)
from fewlabel.data.images.tiff import has_several_pages, tiff_images
from fewlabel.data.scenes.cutting import cut
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError, some_of
from fewlabel.results import Embeddings
from fewlabel.runtime.process_group import require_alike
from fewlabel.runtime.progress import say


def scan(
    source: Collection,
    *,
    path_column: str | None = None,
    or_embeddings: bool = False,
    tiling: Tiling | None = None,
    cut_small: bool = False,  # whether an image that fits a window becomes one too
) -> dict[str, Origin]:
    """`find_images`, cut by `tiling`, and checked to be the same in every process."""
    images = find_images(source, path_column=path_column, or_embeddings=or_embeddings)
    if not are_embeddings(images):
        images = cut(images, tiling, small_too=cut_small) if tiling else _without_scenes(images)
    require_alike(list(images), f"the images in {source}")
    return images


def find_images(
    source: Collection, *, path_column: str | None = None, or_embeddings: bool = False
) -> dict[str, Origin]:
    """Every image, by name. Files are sorted, with symbolic links resolved.

    `path_column` is for a data frame. With `or_embeddings`, a table's rows stand for images.
    """
    require_images(source)
    if or_embeddings and holds_embeddings(source):
        return {**read_embeddings(source, path_column)}
    if is_npz(source) if isinstance(source, Path) else isinstance(source.items, Embeddings):
        raise InputError(
            f"This takes images, and {source} holds embeddings. Those are for `fit`, `suggest`, "
            "and `predict` with a run that was fitted on embeddings."
        )
    if not isinstance(source, Path):
        items = source.items
        if is_frame(items) or is_series(items):
            items = images_in(items, path_column)
        return _from_items(items)
    if source.is_dir():
        found = _from_folder(source)
    elif is_archive(source.name):
        found = {**members(source.resolve())}
    elif source.suffix.lower() == ".npy" and (stack := mapped(source)).ndim > 3:
        return _from_items(stack)
    else:
        found = {source.name: source.resolve()}
    if not found:
        raise InputError(
            f"Found no images in {source} or below it. Give a folder of JPEG, PNG, TIFF, WebP, "
            "BMP, GIF, AVIF, HEIC, DICOM or .npy files, or of .tar or .parquet shards."
        )
    return {
        own: image for name in sorted(found) for own, image in _in_file(name, found[name]).items()
    }


def _in_file(name: str, origin: Origin) -> dict[str, Origin]:
    """The image itself, unless it is a TIFF file with several."""
    if isinstance(origin, Path) and name.lower().endswith((".tif", ".tiff")):
        with suppress(Exception), open_file(origin) as file:  # decoding will say what is wrong
            if has_several_pages(file) and (count := len(tiff_images(file))) > 1:
                return {f"{name}#series={n}": Series(origin, n) for n in range(count)}
    return {name: origin}


def _without_scenes(images: dict[str, Origin]) -> dict[str, Origin]:
    if not (scenes := [name for name in images if is_only_a_scene(name)]):
        return images
    problem = "slides and JPEG 2000 scenes are read only in windows. Add --tile PX, such as 256."
    if len(scenes) == len(images):
        raise InputError(f"Cannot read {some_of(scenes, limit=3)} whole: {problem}")
    say(f"Leaving out {some_of(scenes, limit=3)}: {problem}")
    return {name: origin for name, origin in images.items() if not is_only_a_scene(name)}


def _from_folder(folder: Path) -> dict[str, Origin]:
    files = _files_below(folder)
    mention_unsupported(files)
    slides = tuple(f"{name[:-5]}/" for name in files if name.lower().endswith(".mrxs"))
    images = {
        name: path
        for name, path in files.items()
        if is_image(name) or is_only_a_scene(name) or is_dicom_file(name, path)
        if not name.startswith(slides)  # such a slide's parts lie in a folder of its name
    }
    found: dict[str, Origin] = {**without_masks(images)}
    archives = {name: path for name, path in files.items() if is_archive(name)}
    if found and archives:  # often the very archive that the images came from
        say(
            f"Leaving out {some_of(sorted(archives), limit=3)}: archives are read only from a "
            "folder that has no image files."
        )
    return found or {
        f"{name}/{inner}": member
        for name, path in archives.items()
        for inner, member in members(path).items()
    }


def _from_items(items: object) -> dict[str, Origin]:
    """Images in memory are named by their place, and paths as they are written."""
    shape: tuple[int, ...] = getattr(items, "shape", ()) if hasattr(items, "dtype") else ()
    is_one = len(shape) == 2
    if len(shape) == 3:  # one image of several bands, or else a stack of grey ones
        is_one = shape[0] == 3 or shape[2] in (1, 3, 4) or shape[0] == shape[1] != shape[2]
    if is_one or hasattr(items, "getbands"):
        items = [items]
    if not (hasattr(items, "__getitem__") and hasattr(items, "__len__") and len(items)):
        raise InputError(
            f"This {type(items).__name__} holds no images that can be reached by number. Give a "
            "folder, an array [N, H, W, C], a list of images, or a Dataset that has a length."
        )
    listed = items.tolist() if len(shape) == 1 and hasattr(items, "tolist") else items
    if isinstance(listed, list | tuple) and all(isinstance(i, str | os.PathLike) for i in listed):
        paths: dict[str, Origin] = {}
        for index, path in enumerate(map(Path, listed)):
            name = path.as_posix()
            real = Path(os.path.realpath(path.expanduser()))  # `resolve` fails on a looping link
            paths[f"{name} ({index})" if name in paths else name] = real
        return paths
    held = InMemory(items)
    return {str(index): Item(held, index) for index in range(len(items))}


def in_sample_order(images: Images, seed: int) -> dict[str, Origin]:
    """Reorder so that any first part is an even sample, with each subfolder in proportion."""
    names, origins = list(images), list(images.values())
    offset, golden_ratio = random.Random(seed).random(), (5**0.5 - 1) / 2
    order = np.argsort((offset + np.arange(len(names)) * golden_ratio) % 1, kind="stable")
    return {names[index]: origins[index] for index in order.tolist()}


def first(images: Images, count: int) -> dict[str, Origin]:
    return dict(islice(images.items(), count))


def _files_below(folder: Path) -> dict[str, Path]:
    """Each file's real path, by its relative name. No folder is read twice.

    A folder that has several names takes the one that passes through the fewest links.
    """
    root = Path(os.path.realpath(folder))
    files: dict[str, Path] = {}
    waiting, visited = deque([("", root)]), set[Path]()
    repeated, broken = list[str](), list[str]()
    while waiting:
        prefix, here = waiting.popleft()
        if here in visited:
            repeated.append(prefix)
            continue
        visited.add(here)
        for entry in _entries(here):
            name, path = prefix + entry.name, here / entry.name
            if not entry.is_symlink() and not entry.is_dir():
                files[name] = path
                continue
            target = Path(os.path.realpath(path))  # which also resolves Windows's junctions
            if not os.path.exists(target) and not is_image(name):  # noqa: PTH110 (never raises)
                broken.append(name)
            elif not os.path.isdir(target):  # noqa: PTH112
                files[name] = target  # a lost image is reported with the other unreadable ones
            elif target == path:
                waiting.appendleft((f"{name}/", target))
            elif here.is_relative_to(target) or root.is_relative_to(target):
                repeated.append(f"{name}/")
            else:
                waiting.append((f"{name}/", target))
    if repeated:
        say(
            f"Leaving out {some_of(sorted(repeated), limit=3)}: links that lead back up, or to a "
            "folder that is read under another name."
        )
    if broken:
        say(f"Leaving out {some_of(sorted(broken), limit=3)}: links that lead nowhere.")
    return files


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    if not os.access(folder, os.R_OK | os.X_OK):
        say(f"Leaving out {folder}: no permission to read it.")
        return []
    visible = (entry for entry in os.scandir(folder) if not is_hidden(entry.name))
    return sorted(visible, key=lambda entry: entry.name)
