"""The files below a folder, whatever links it holds."""

import os
from collections import deque
from pathlib import Path

from fewlabel.data.images.kinds import is_hidden, is_image
from fewlabel.errors import some_of
from fewlabel.runtime.progress import say


def files_below(folder: Path) -> dict[str, Path]:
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
