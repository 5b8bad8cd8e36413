"""Which image a label file's path means."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from fewlabel.data.images.origins import Images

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
        if name := self._names.get(composed(path)) or self._names.get(tidy(path)):
            return [name]
        if found := self.beside(path):
            return found
        path = tidy(path)
        if "/" in path and self._beside and os.path.isfile(self._beside / path):  # noqa: PTH113
            return []  # a real file, and none of ours: test/1.jpg, say, beside our train/1.jpg
        if moved := self._moved(path):
            root, name = moved
            return [name] if self._is_our_root(root) else []
        return self._ending_in(path)

    def beside(self, path: str) -> list[str]:
        """The image at `path` from the label file's own folder, or at an absolute `path`."""
        if self._beside is None or "\0" in path:
            return []
        whole = os.path.expanduser(tidy(path))  # noqa: PTH111 (never raises)
        name = self._by_file.get(Path(os.path.realpath(self._beside / whole)))
        return [name] if name else []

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
        unknown = (path for path in map(tidy, self._paths) if path not in self._names)
        return {moved[0] for path in unknown if (moved := self._moved(path))}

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
