"""Which image a label file's path means. It may be a URL, a window, or a scene and its windows."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from fewlabel.data.images.origins import Images
from fewlabel.data.labels.sheets import Row
from fewlabel.data.labels.values import composed as composed
from fewlabel.data.scenes.grid import by_grid, tiling_of

_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:/")
_SERVED = re.compile(r"(?:https?://[^?]*)?/[^?]*\?(?:d|filepath)=([^&]+)")
_WEB = re.compile(r"https?://[^/]*/([^?#]+)")
_STORE = re.compile(r"(?!https?:)[a-z][a-z0-9+-]+://[^/]*/(.+)")  # s3, gs, azure-blob, file
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))$")
_WINDOW = re.compile(r"#x=\d+,y=\d+,size=(\d+)\s*$")


def tidy(path: str) -> str:
    return posixpath.normpath(composed(path).strip().strip('"').replace("\\", "/"))


class Matcher:
    """`paths` are all those of one label file, which lies in the folder `beside`."""

    def __init__(
        self, images: Images, paths: Iterable[str], *, folder: Path | None, beside: Path | None
    ) -> None:
        self._images, self._paths, self._folder, self._beside = images, paths, folder, beside

    def find(self, path: str) -> list[str]:
        """The names that `path` may mean, by the surest rule that gives any."""
        if name := path if path in self._images else self._names.get(composed(path)):
            return [name]
        remote = path_in_url(path)
        plain = remote or path
        return (
            self._find(plain, is_remote=bool(remote))
            or self._find(unquote(plain), is_remote=bool(remote))
            or self._uploaded_as(plain)
        )

    def beside(self, path: str) -> list[str]:
        """The image at `path` from the label file's own folder, or at an absolute `path`."""
        return self._file_at(self._beside, path)

    def _find(self, path: str, *, is_remote: bool) -> list[str]:
        if name := self._names.get(composed(path)) or self._names.get(tidy(path)):
            return [name]
        if found := self._through_link(path) or self.beside(path):
            return found
        path = tidy(path)
        if "/" in path and self._beside and os.path.isfile(self._beside / path):  # noqa: PTH113
            return []  # a real file, and none of ours: test/1.jpg, say, beside our train/1.jpg
        if moved := self._moved(path):
            root, name = moved
            return [name] if self._is_our_root(f"/{root}" if is_remote else root) else []
        return self._ending_in(path)

    def _through_link(self, path: str) -> list[str]:
        """The image at `path` in IMAGES, where a second link leads to its folder."""
        return self._file_at(self._folder, path) if ".." not in tidy(path).split("/") else []

    def _file_at(self, folder: Path | None, path: str) -> list[str]:
        if folder is None:
            return []
        try:
            whole = os.path.expanduser(tidy(path))  # noqa: PTH111 (accepts an unknown ~user)
            name = self._by_file.get(Path(os.path.realpath(folder / whole)))
        except ValueError:  # no file can have this name: it has a NUL, say
            return []
        return [name] if name else []

    def _uploaded_as(self, path: str) -> list[str]:
        """The images that Label Studio may have stored at `path`. An upload loses its folder."""
        matches = (self._by_upload.get(composed(name)) for name in uploaded_names(path))
        return next(filter(None, matches), [])

    def _moved(self, path: str) -> tuple[str, str] | None:
        """The folders above, and the longest ending that is an image's whole name."""
        for slash in re.finditer("/", path):
            if name := self._names.get(path[slash.end() :]):
                return path[: slash.end()], name
        return None

    def _is_our_root(self, root: str) -> bool:
        """It has the name of IMAGES, or it is where another machine kept all of these images."""
        if self._folder and f"/{root}".endswith(f"/{self._folder_name}/"):
            return True
        return bool(_ABSOLUTE.match(root)) and len(self._roots) == 1

    def _ending_in(self, path: str) -> list[str]:
        """Images whose names end so; failing that, in another case or without the extension."""
        stem = posixpath.basename(path).casefold()
        alike = dict.fromkeys(self._by_stem.get(stem, []))
        for fold, cut in ((str, False), (str, True), (str.casefold, False), (str.casefold, True)):
            found = [
                self._names[name]
                for name in alike
                if fold(f"/{posixpath.splitext(name)[0] if cut else name}").endswith(
                    fold(f"/{path}")
                )
            ]
            if found:
                return found
        return []

    @cached_property
    def _names(self) -> dict[str, str]:
        return {composed(name): name for name in self._images}

    @cached_property
    def _folder_name(self) -> str:
        return composed(Path(os.path.abspath(self._folder or "")).name)  # noqa: PTH100

    @cached_property
    def _roots(self) -> set[str]:
        paths = (tidy(path_in_url(path) or path) for path in self._paths)
        unknown = (path for path in paths if path not in self._names)
        moves = (self._moved(path) or self._moved(tidy(unquote(path))) for path in unknown)
        return {unquote(moved[0]) for moved in moves if moved}

    @cached_property
    def _by_upload(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for spelt, name in self._names.items():
            index[as_uploaded(posixpath.basename(spelt))].append(name)
        return index

    @cached_property
    def _by_file(self) -> dict[object, str]:
        return {origin: name for name, origin in reversed(list(self._images.items()))}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._names:
            file = posixpath.basename(name).casefold()
            index[file].append(name)
            index[posixpath.splitext(file)[0]].append(name)
        return index


def path_in_url(url: str) -> str | None:
    """The file's path on its server or in its bucket, still percent-encoded; None if no URL."""
    url = url.strip()
    match = _SERVED.match(url) or _WEB.match(url) or _STORE.match(url)
    return match[1] if match else None


def uploaded_names(path: str) -> tuple[str, ...]:
    """The name of Label Studio's copy of an upload, and that name without its random prefix."""
    match = _UPLOAD.search(unquote(path))
    return match.groups() if match else ()


def as_uploaded(name: str) -> str:
    """The name that a file gets on upload: spaces become underscores, and punctuation is lost."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def with_scenes_spread(
    rows: Sequence[Row], images: Images, *, folder: Path | None, beside: Path
) -> Sequence[Row]:
    """A scene's row becomes one for each of its windows that has no row of its own.

    Those that have one are still in the scene's group.
    """
    if not (grids := {grid.name: (grid, own) for grid, own in by_grid(images).items()}):
        return rows
    scenes = {name: grid.scene.source for name, (grid, _) in grids.items()}
    whole = {name: origin for name, origin in images.items() if not _WINDOW.search(name)}
    paths = [_WINDOW.sub("", row.path) for row in rows]
    matcher = Matcher(scenes | whole, paths, folder=folder, beside=beside)
    own, of_scenes = [], list[Row]()
    for row, path in zip(rows, paths, strict=True):
        if len(found := matcher.find(path)) != 1 or found[0] not in grids:
            own.append(row)
        elif place := _WINDOW.search(row.path):
            own.append(replace(row, path=found[0] + place[0].strip()))
        else:
            grid, windows = grids[found[0]]
            group = row.group or grid.scene.digest.hex()
            of_scenes += [replace(row, path=name, group=group) for name in windows]
    named, groups = {row.path for row in own}, {row.path: row.group for row in of_scenes}
    own = [replace(row, group=row.group or groups.get(row.path, "")) for row in own]
    return [*own, *(row for row in of_scenes if row.path not in named)]


def scene_groups(images: Images) -> dict[str, str]:
    """For windows that have their scene's label, which makes them one piece of evidence."""
    return {name: grid.scene.digest.hex() for grid, own in by_grid(images).items() for name in own}


def window_advice(path: str, images: Images) -> str:
    """Why a window that a row names is not among the images. A blank if it names none."""
    if not (place := _WINDOW.search(path)):
        return ""
    if not (tiling := tiling_of(images)):
        return (
            f"It is a window: add --tile {place[1]}, or the --tile, --stride and --magnification "
            "that it was labelled with."
        )
    return (
        f"It is empty, or was not cut with {' '.join(tiling.flags())}. Give the --tile, --stride "
        "and --magnification that it was labelled with, or remove such rows."
    )
