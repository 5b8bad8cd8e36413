"""How a task's labels are written: one class an image, or any number of them.

A label is always text, as a cell holds it. A blank one means that the image is unlabelled.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from fewlabel.data.labels.values import listed_names
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say

NO_CLASS = "none"  # the label of an image that has none of the classes
_SEPARATOR = re.compile("[;|]")
_LIST_OF_NUMBERS = re.compile(r"\[[-\d.,\s]+\]")
_MARKS = {"0", "1", "0.0", "1.0", "True", "False"}
_THE_FLAG = "If an image can have several classes, `fit` and `label` take --multi-label."


class LabelSyntax(ABC):
    is_exclusive: bool  # whether an image's class rules out the others

    @abstractmethod
    def names_in(self, cell: str, place: str) -> list[str]:
        """What a cell names, as it was written. `place` says where it is, for an error."""

    @abstractmethod
    def conflict(self, name: str, other: str) -> str:
        """Why two different names cannot be given to one image, or a blank if they can."""

    @abstractmethod
    def warn_of_joined(self, places: Mapping[str, str]) -> None:
        """Warn of the first name that may be several classes. `places` says where each is."""

    @abstractmethod
    def label_of(self, classes: Iterable[str]) -> str:
        """The label of an image that has just these classes."""

    @abstractmethod
    def classes_in(self, label: str) -> tuple[str, ...]: ...

    @abstractmethod
    def difference(self, label: str, other: str) -> str:
        """The `other` label in few words, for a reader who sees `label`."""


@dataclass(frozen=True)
class OneClass(LabelSyntax):
    is_exclusive = True

    def names_in(self, cell: str, place: str) -> list[str]:
        names = listed_names(cell, place)
        if names is None:
            return [cell]
        if len(names := list(dict.fromkeys(names))) > 1:
            raise InputError(
                f"{place}: the image has several labels ({some_of(names)}). Keep one. {_THE_FLAG}"
            )
        return names

    def conflict(self, name: str, other: str) -> str:
        return f"An image cannot have several labels: keep one of the two. {_THE_FLAG}"

    def warn_of_joined(self, places: Mapping[str, str]) -> None:
        for name, place in places.items():
            if len(_parts(name)) > 1 or _is_made_of(name, places):
                say(
                    f"Warning: {place}: {name!r} is read as one class, not as several labels. "
                    f"{_THE_FLAG}"
                )
                return

    def label_of(self, classes: Iterable[str]) -> str:
        return next(iter(classes), "")

    def classes_in(self, label: str) -> tuple[str, ...]:
        return (label,)

    def difference(self, label: str, other: str) -> str:
        return other


@dataclass(frozen=True)
class SeveralClasses(LabelSyntax):
    """The classes in sorted order, joined by semicolons; or `NO_CLASS`."""

    is_exclusive = False

    def names_in(self, cell: str, place: str) -> list[str]:
        if not (cell := cell.strip()):
            return []
        listed = listed_names(cell, place)
        if _LIST_OF_NUMBERS.fullmatch(cell):
            listed = re.findall(r"[-\d.]+", cell)
        if listed and len(listed) > len({*listed}) and {*listed} <= _MARKS:
            raise InputError(
                f"{place}: {cell[:50]!r} has a 0 or 1 for each class, and not their names. "
                "Give each class a column, or write the image's classes as a;b."
            )
        if listed and (joined := [name for name in listed if _SEPARATOR.search(name)]):
            raise InputError(f"{place}: the class {joined[0]!r} holds a ; or a |. Rename it.")
        parts = _parts(cell) if listed is None else [n.strip() for n in listed if n.strip()]
        names = [NO_CLASS if name.casefold() == NO_CLASS else name for name in parts]
        if NO_CLASS in names and {*names} != {NO_CLASS}:
            raise InputError(f"{place}: {cell[:50]!r}. {self.conflict(NO_CLASS, '')}")
        return list(dict.fromkeys(names)) or [NO_CLASS]

    def conflict(self, name: str, other: str) -> str:
        if NO_CLASS not in (name, other):
            return ""
        return f"{NO_CLASS!r} means that the image has no class, so it cannot stand beside one."

    def warn_of_joined(self, places: Mapping[str, str]) -> None:
        for name, place in places.items():
            if re.search(r"(?<!\d),|,(?!\d)", name) or _is_made_of(name, places):
                say(f"Warning: {place}: {name!r} is read as one class. Join several with a ;")
                return

    def label_of(self, classes: Iterable[str]) -> str:
        return ";".join(sorted(set(classes) - {NO_CLASS})) or NO_CLASS

    def classes_in(self, label: str) -> tuple[str, ...]:
        return () if label in ("", NO_CLASS) else tuple(label.split(";"))

    def difference(self, label: str, other: str) -> str:
        had, has = set(self.classes_in(label)), set(self.classes_in(other))
        return ", ".join([*sorted(has - had), *(f"no {name}" for name in sorted(had - has))])


ONE_CLASS, SEVERAL_CLASSES = OneClass(), SeveralClasses()


def _parts(text: str, separator: str | re.Pattern[str] = _SEPARATOR) -> list[str]:
    return [part.strip() for part in re.split(separator, text) if part.strip()]


def _is_made_of(name: str, others: Container[str]) -> bool:
    """Whether it is several words, of which each is a class."""
    words = _parts(name, r"\s|(?<!\d),|,(?!\d)")  # not the decimal comma of 1,5
    return len(words) > 1 and all(word in others for word in words)
