"""How a task's labels are written: one class an image, or any number of them.

A label is always text, as a cell holds it. A blank one means that the image is unlabelled.
"""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fewlabel.errors import InputError, some_of

NO_CLASS = "none"  # the label of an image that has none of the classes
ANOMALOUS = "anomalous"  # the answer for an image that is not of the only labelled class
_SEPARATOR = re.compile("[;|]")
_COMMA = r"(?<!\d),|,(?!\d)"  # not the decimal comma of 1,5
_LIST_OF_NUMBERS = re.compile(r"\[[-\d.,\s]+\]")
_STRUCTURE = re.compile(r"""\[\s*[]{"']|\{\s*["']""")  # how a list of names or an object starts
_LONGEST_LITERAL = 10_000
_MARKS = {"0", "1", "0.0", "1.0", "True", "False"}
_THE_FLAG = "If an image can have several classes, `fit` and `label` take --multi-label."


class LabelSyntax(ABC):
    is_exclusive: bool  # whether an image's class rules out the others
    how_to_join: str  # advice for a name that is meant as several classes

    @abstractmethod
    def names_in(self, cell: str, place: str) -> list[str]:
        """What a cell names, as it was written. `place` says where it is, for an error."""

    @abstractmethod
    def conflict(self, name: str, other: str) -> str:
        """Why two different names cannot be given to one image, or a blank if they can."""

    @abstractmethod
    def joined(self, names: Collection[str]) -> list[str]:
        """Those of a collection's names that could each be one class or several."""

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
    is_exclusive, how_to_join = True, _THE_FLAG

    def names_in(self, cell: str, place: str) -> list[str]:
        names = _listed_names(cell, place)
        if names is None:
            return [cell]
        if len(names := list(dict.fromkeys(names))) > 1:
            raise InputError(
                f"{place}: the image has several labels ({some_of(names)}). Keep one. {_THE_FLAG}"
            )
        return names

    def conflict(self, name: str, other: str) -> str:
        return f"An image cannot have several labels: keep one of the two. {_THE_FLAG}"

    def joined(self, names: Collection[str]) -> list[str]:
        return [name for name in names if len(_parts(name)) > 1 or _is_made_of(name, names)]

    def label_of(self, classes: Iterable[str]) -> str:
        return next(iter(classes), "")

    def classes_in(self, label: str) -> tuple[str, ...]:
        return (label,)

    def difference(self, label: str, other: str) -> str:
        return other


@dataclass(frozen=True)
class NormalOrNot(OneClass):
    """The only class that was labelled, or `ANOMALOUS`."""


@dataclass(frozen=True)
class SeveralClasses(LabelSyntax):
    """The classes in sorted order, joined by semicolons; or `NO_CLASS`."""

    is_exclusive, how_to_join = False, "If it is several, put a ; between them."

    def names_in(self, cell: str, place: str) -> list[str]:
        if not (cell := cell.strip()):
            return []
        listed = _listed_names(cell, place)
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

    def joined(self, names: Collection[str]) -> list[str]:
        return [name for name in names if re.search(_COMMA, name) or _is_made_of(name, names)]

    def label_of(self, classes: Iterable[str]) -> str:
        return ";".join(sorted(set(classes) - {NO_CLASS})) or NO_CLASS

    def classes_in(self, label: str) -> tuple[str, ...]:
        return () if label in ("", NO_CLASS) else tuple(label.split(";"))

    def difference(self, label: str, other: str) -> str:
        had, has = set(self.classes_in(label)), set(self.classes_in(other))
        return ", ".join([*sorted(has - had), *(f"no {name}" for name in sorted(had - has))])


ONE_CLASS, NORMAL_OR_NOT, SEVERAL_CLASSES = OneClass(), NormalOrNot(), SeveralClasses()


def _parts(text: str, separator: str | re.Pattern[str] = _SEPARATOR) -> list[str]:
    return [part.strip() for part in re.split(separator, text) if part.strip()]


def _is_made_of(name: str, others: Container[str]) -> bool:
    """Whether it is several words, of which each is a class."""
    words = _parts(name, rf"\s|{_COMMA}")
    return len(words) > 1 and all(word in others for word in words)


def _listed_names(cell: str, place: str) -> list[str] | None:
    """The names in a cell that is a list or Label Studio's answer. None if it is plain text."""
    if not _STRUCTURE.match(cell):
        return None
    names = _names_in(_parsed(cell))
    if names is None:
        raise InputError(
            f"{place}: the label {cell[:50]!r} is not a class; it may be a box or a mask. "
            "Export one class for each whole image, or name another column with --label-column."
        )
    return names


def _parsed(cell: str) -> Any:
    """The value of JSON, or of a list as Python prints it; or else the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if len(cell) < _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.replace("' '", "', '"))  # NumPy prints no commas
    return cell


def _names_in(value: Any) -> list[str] | None:
    """None if the value is anything but class names."""
    names = []
    for item in value if isinstance(value, list) else [value]:
        match item:
            case str():
                names.append(item)
            case {"choices": [*choices]} if "x" not in item:
                names += map(str, choices)
            case {"taxonomy": [*branches]} if all(isinstance(b, list) for b in branches):
                names += ["/".join(map(str, branch)) for branch in branches]
            case {"text": [*texts]} if "x" not in item:
                names += map(str, texts)
            case {"rating": number} | {"number": number} if "x" not in item:
                names.append(str(number))
            case _:
                return None
    return names
