"""The class that a label stands for, after a labelling tool, pandas or a spreadsheet wrote it."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from fewlabel.errors import InputError

MISSING = ("nan", "NaN", "<NA>", "NaT")  # pandas's words for a blank. NA and None may be classes.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0)?")
_STRUCTURE = re.compile(r"""\[\s*[]{"']|\{\s*["']""")  # how a list of names or an object starts
_LONGEST_LITERAL = 10_000


def listed_names(cell: str, place: str) -> list[str] | None:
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


def restored(labels: Collection[str]) -> dict[str, str]:
    """What each of a column's labels was before pandas or a spreadsheet changed it, if they did.

    Whole numbers lose their .0 only if the column has nothing else, or has them both ways.
    """
    changes = {label: "" for label in labels if label in MISSING}
    numbers = {label: match[1] for label in labels if (match := _WHOLE_NUMBER.fullmatch(label))}
    only_numbers = len(numbers) + len(changes) == len(labels)
    changes |= {label: n for label, n in numbers.items() if only_numbers or n in numbers}
    first_spelling: dict[str, str] = {}
    for label in labels:
        if label.lower() in ("true", "false"):
            changes[label] = first_spelling.setdefault(label.lower(), label)
    return {label: original for label, original in changes.items() if label != original}


def as_known(label: str, classes: Collection[str]) -> str:
    """The class among these that is the same whole number as `label`, or else `label` itself."""
    if label in classes or not (match := _WHOLE_NUMBER.fullmatch(label)):
        return label
    return next((each for each in (match[1], f"{match[1]}.0") if each in classes), label)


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
            case _:
                return None
    return names
