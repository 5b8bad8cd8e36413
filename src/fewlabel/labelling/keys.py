"""Which digit gives which class. A class keeps its digit, in this sitting and the next."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fewlabel.errors import InputError
from fewlabel.runtime.cache import cache_folder
from fewlabel.runtime.files import read_json, write_json

_DIGITS = tuple("1234567890")
_FORMAT_VERSION = 1


class ClassKeys:
    """The digits are remembered in the cache. Without it, they go by the classes' names."""

    def __init__(self, labels: Path) -> None:
        self._name = f"{hashlib.sha256(os.fsencode(labels)).hexdigest()[:32]}.keys"
        self._current: dict[str, str] = {}  # blank for a class with no digit
        self._remembered: dict[str, str] = {}  # of classes that have gone too: an undo returns them
        with suppress(OSError, InputError, KeyError):
            self._remembered = read_json(self._file, version=_FORMAT_VERSION)["keys"]

    def of(self, classes: Collection[str]) -> dict[str, str]:
        """The digit of each class, or a blank, in the order to list them in."""
        if self._current.keys() != set(classes):
            self._current = self._assigned(sorted(classes, key=_in_name_order))
            self._remembered |= self._current
            with suppress(OSError, InputError):  # a cache that cannot be written costs only this
                write_json(self._file, {"keys": self._remembered}, version=_FORMAT_VERSION)
        return self._current

    def hand_on(self, old: str, new: str) -> None:
        self._remembered[new] = self._remembered.get(old, "")

    @property
    def _file(self) -> Path:
        return cache_folder() / self._name

    def _assigned(self, classes: list[str]) -> dict[str, str]:
        # A name that starts with a digit gets no key, unless it is that digit and no class is a
        # longer number: with the classes 1 and 12, the first digit must wait for a second.
        numbered = [name for name in classes if name.startswith(_DIGITS)]
        are_digits = all(name in _DIGITS for name in numbered if name.isdecimal())
        keys: dict[str, str] = {}
        for name in sorted(classes, key=lambda name: name not in self._current):
            key = self._remembered.get(name)
            is_kept = key is not None and name not in _DIGITS
            if is_kept and not (key and key in keys.values()):
                keys[name] = key or ""
        for name in numbered:
            is_own = are_digits and name in _DIGITS and name not in keys.values()
            keys.setdefault(name, name if is_own else "")
        taken = {*keys.values(), *(name[0] for name in numbered)}
        free = [digit for digit in _DIGITS if digit not in taken]
        for name in classes:
            if name not in keys:
                keys[name] = free.pop(0) if free else ""
        in_order = sorted(classes, key=lambda name: (*_DIGITS, "").index(keys[name]))
        return {name: keys[name] for name in in_order}


def _in_name_order(name: str) -> tuple[int, str]:
    """Whole numbers by their size, before other names."""
    return (0, name.zfill(20)) if name.isdecimal() else (1, name.casefold())
