"""A folder of links for each predicted class. The images themselves stay where they are."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain, compress
from pathlib import Path

from fewlabel.data.columns import SORTED_MANIFEST, UNFAMILIAR_FOLDER, UNSURE_FOLDER
from fewlabel.data.images.kinds import is_hidden
from fewlabel.data.images.origins import Collection, Images, Origin, Window
from fewlabel.data.label_syntax import NORMAL_OR_NOT, ONE_CLASS, LabelSyntax
from fewlabel.data.scenes.readers import Unreadable
from fewlabel.errors import InputError, first_line, some_of
from fewlabel.results import Predictions
from fewlabel.runtime.files import (
    nearest_existing,
    read_json,
    require_apart,
    require_writable,
    scratch_folder,
    write_json,
)
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say

FORMAT_VERSION = 1
_TABLES = (".csv", ".tsv", ".xlsx")
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')  # on any of the usual systems
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\.|$)", re.IGNORECASE)
_LONGEST_BYTES = 240
_LONGEST_PAUSE = 0.25  # seconds between two links of one command
_EXPLORER_FILES = ("thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class _Manifest:
    """The folder's hidden file, which tells our links from the user's own."""

    links: dict[str, str]  # each link's target, by its path in the folder
    finished: bool


@on_first
def require_sortable(
    folder: Path, source: Collection, images: Images, *, table: Path | None, overwrite: bool
) -> None:
    if not all(isinstance(origin, Path) or _is_unreadable(origin) for origin in images.values()):
        raise InputError("--sort-into links to files, and these images are none. Use --out.")
    if isinstance(source, Path):
        require_apart(folder, source, option="--sort-into")
    require_writable(folder / SORTED_MANIFEST, option="--sort-into")
    _require_links(nearest_existing(folder))
    written = os.path.realpath(table) if table else None
    if written and folder.resolve().is_relative_to(written):
        raise InputError(
            f"--out {table} is in the way of --sort-into. Name a file such as all.csv."
        )
    if written and Path(written).parent == folder.resolve() and not Path(written).suffix:
        raise InputError(f"--out {table} could be a class's folder. End it in .csv or .xlsx.")
    held = [each for each in _contents(folder) if os.path.realpath(each) != written]
    manifest = _read_manifest(folder, images)
    files = [p for p in held if not (p.is_symlink() or p.is_dir() or p.suffix.lower() in _TABLES)]
    if files or (held and not manifest):
        raise InputError(f"{folder} holds files of your own. Give --sort-into a new folder.")
    if held and manifest and manifest.finished and not overwrite:
        raise InputError(f"{folder} already has links. Add --overwrite, or choose another folder.")


def _is_unreadable(origin: Origin) -> bool:
    return isinstance(origin, Window) and isinstance(origin.scene, Unreadable)


@contextmanager
def sorted_into(
    folder: Path, images: Images, predictions: Predictions, syntax: LabelSyntax = ONE_CLASS
) -> Iterator[None]:
    """Make the links. Until the block ends too, the same command may be run again."""
    links = _link(folder, images, predictions, syntax)
    yield
    on_first(_write_manifest)(folder, _Manifest(links, finished=True))


@on_first
def _link(
    folder: Path, images: Images, predictions: Predictions, syntax: LabelSyntax
) -> dict[str, str]:
    _remove_earlier(folder, images)
    left = _contents(folder)
    kept = [each for each in left if each.is_symlink()]
    if kept:
        shown = some_of((each.relative_to(folder) for each in kept), limit=3)
        say(f"Keeping the links {shown} in {folder}, which fewlabel did not put there.")
    taken = [p.name for p in left if p.parent == folder and (p.is_symlink() or p.is_file())]
    taken += [UNSURE_FOLDER, UNFAMILIAR_FOLDER]
    places = {label: syntax.classes_in(label) or (label,) for label in set(predictions.labels)}
    classes = file_names(sorted({*chain(*places.values())} - {""}), taken)
    classes[""] = UNSURE_FOLDER
    names = file_names(predictions.paths, [each.name for each in kept])
    strange = set(compress(predictions.paths, predictions.unfamiliar))
    if syntax == NORMAL_OR_NOT:  # their answer says so
        strange.clear()
    links = {
        f"{UNFAMILIAR_FOLDER if label and path in strange else classes[own]}/{names[path]}": str(
            images[path]
        )
        for path, label in zip(predictions.paths, predictions.labels, strict=True)
        for own in places[label]
    }
    _write_manifest(folder, _Manifest(links, finished=False))
    for name, target in links.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(target)
    return links


def _remove_earlier(folder: Path, images: Images) -> None:
    if not (manifest := _read_manifest(folder, images)):
        return
    _write_manifest(folder, _Manifest(manifest.links, finished=False))
    for each in _contents(folder):
        target = manifest.links.get(each.relative_to(folder).as_posix())
        if target and each.is_symlink() and os.path.realpath(each) == os.path.realpath(target):
            each.unlink()
    for name in {Path(link).parent.name for link in manifest.links}:
        with suppress(OSError):  # it holds something of the user's
            (folder / name).rmdir()


def _read_manifest(folder: Path, images: Images) -> _Manifest | None:
    if not (file := folder / SORTED_MANIFEST).exists():
        return None
    if file.stat().st_size:
        return _Manifest(**read_json(file, version=FORMAT_VERSION))
    return _Manifest(_links_made_with(file, images), finished=True)


def _links_made_with(manifest: Path, images: Images) -> dict[str, str]:
    """Our links, if the manifest is an empty file: those made right after it and never moved."""
    usual = set(file_names(images).values())
    links = sorted(
        (each.lstat().st_mtime, each) for each in _contents(manifest.parent) if each.is_symlink()
    )
    ours, latest = {}, manifest.stat().st_mtime
    for made, link in links:
        if made > latest + _LONGEST_PAUSE:
            break
        target, is_moved = link.readlink(), link.lstat().st_ctime > made
        is_named = link.name in usual or link.name.endswith(_UNSAFE.sub("_", target.name))
        if made >= latest and is_named and not is_moved and link.parent.parent == manifest.parent:
            ours[link.relative_to(manifest.parent).as_posix()] = str(target)
        latest = max(latest, made)
    return ours


def _write_manifest(folder: Path, manifest: _Manifest) -> None:
    write_json(folder / SORTED_MANIFEST, asdict(manifest), version=FORMAT_VERSION)


def _require_links(folder: Path) -> None:
    with scratch_folder(folder) as scratch:
        try:
            (scratch / "link").symlink_to("nothing")
        except OSError as error:
            raise InputError(
                f"Links cannot be made in {folder} ({error.strerror or first_line(error)}). Use "
                "--out, or another drive; on Windows, turn on Developer Mode."
            ) from error


def _contents(folder: Path) -> list[Path]:
    """All that is not hidden, at any depth. Links are not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name)]
        files = [n for n in files if not is_hidden(n) and n.lower() not in _EXPLORER_FILES]
        found += [Path(parent, name) for name in (*folders, *files)]
    return found


def file_names(texts: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """For each, a name that any system accepts and that no other has, even in another case."""
    names, used = {}, {name.casefold() for name in taken}
    for text in texts:
        safe = _UNSAFE.sub("_", os.fsencode(text)[-_LONGEST_BYTES:].decode(errors="ignore"))
        if not safe or _DEVICE.match(safe) or is_hidden(safe):
            safe = f"_{safe}"
        name, number = safe, 1
        while name.casefold() in used:
            number += 1
            name = f"{Path(safe).stem} ({number}){Path(safe).suffix}"
        used.add(name.casefold())
        names[text] = name
    return names
