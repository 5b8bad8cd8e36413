"""How folders and labels were read for runs whose fingerprints do not cover all contents.

Such a run must meet the same images and classes to be recognised and resumed: repeated and system
folders included, every top folder a class, and labels as they are written.
"""

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path

from fewlabel.runtime.context import set_temporarily

_in_force = ContextVar("earlier_rules", default=False)


def in_force() -> bool:
    return _in_force.get()


def applied() -> AbstractContextManager[None]:
    return set_temporarily(_in_force, True)


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> dict[str, Path]:
    here, files = Path(os.path.realpath(folder)), dict[str, Path]()
    if here in above or not os.access(here, os.R_OK | os.X_OK):
        return {}
    for path in here.iterdir():
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            inner = files_below(path, (*above, here))
            files |= {f"{path.name}/{name}": file for name, file in inner.items()}
        else:
            files[path.name] = Path(os.path.realpath(path))
    return files
