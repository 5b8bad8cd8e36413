"""Which image a label file's path means."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from fewlabel.data.images.origins import Images
from fewlabel.data.labels.urls import as_uploaded, path_in_url, uploaded_names

_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:/")


def composed(text: str) -> str:
    """One spelling for accented letters: macOS stores names with the accents separate."""
    return unicodedata.normalize("NFC", text)


def tidy(path: str) -> str:
    return posixpath.normpath(composed(path).strip().strip('"').replace("\\", "/"))


class Matcher:
    """`paths` are all those of one label file, which lies in the folder `beside`."""

    def __init__(
        self, images: Images, paths: Iterable[str], *, folder: Path | None, beside: Path | None
    ) -> None:
        self._images, self._paths, self._folder, self._beside = images, paths, folder, beside
        self._names = {composed(name): name for name in images}

    def find(self, path: str) -> list[str]:
        """The names that `path` may mean, by the surest rule that gives any."""
        if name := self._names.get(composed(path)):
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
