"""Tables with a column of 0 and 1 for each class."""

import json
import re
from collections.abc import Sequence

from fewlabel.data.labels.columns import LABEL_NAMES, UNLABELLED_NAMES, VAGUE_NAMES, plain
from fewlabel.data.labels.header import Header, Line, cell_at
from fewlabel.data.labels.syntax import LabelSyntax
from fewlabel.data.labels.values import MISSING
from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.progress import say

_NUMBER = re.compile(r"([01])(?:[.,]0+)?(?:e\+?0+)?")  # as spreadsheets and numpy.savetxt write it
_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(map(str.lower, MISSING), "")
_NO_CLASSES = (*VAGUE_NAMES, "index", "unnamed:0", "group")
_MOST_MISTYPED = 0.25  # of a class's cells; with more, the column holds something else


def with_label_column(
    names: Sequence[str], lines: Sequence[Line], header: Header, place: str, syntax: LabelSyntax
) -> list[Line] | None:
    """The lines with their classes in a new first cell, or None if the table is of another kind.

    `header` is that of the result, and `place` names the table up to a line's number.
    """
    columns = {
        at: [_mark(cell_at(cells, at)) for _, cells in lines]
        for at, name in enumerate(names)
        if at + 1 != header.path and plain(name) not in _NO_CLASSES
    }
    odd_rows = {
        at: [row for row, mark in enumerate(marks) if mark not in ("0", "1", "")]
        for at, marks in columns.items()
        if "0" in marks or "1" in marks
    }
    classes = [at for at in odd_rows if not odd_rows[at]]
    if not classes and sum(len(rows) == 1 for rows in odd_rows.values()) < 2:
        return None
    chosen = [[at for at in classes if columns[at][row] == "1"] for row in range(len(lines))]
    for at, rows in odd_rows.items():
        # A column that is set only where no class is, is a class with a mistyped cell.
        beside = (
            own for own, mark in zip(chosen, columns[at], strict=True) if mark not in ("0", "")
        )
        is_mostly_marks = len(rows) <= _MOST_MISTYPED * sum(map(bool, columns[at]))
        if rows and (not any(beside) or (is_mostly_marks and not syntax.is_exclusive)):
            line, cells = lines[rows[0]]
            raise InputError(
                f"{place} {line}: {names[at]!r} is {cells[at][:40]!r}. With a column for each "
                "class, write 0 or 1. Or name the column of labels with --label-column."
            )
    if len(classes) < 2:
        return None
    labels = _class_names({at: names[at].strip() for at in classes})
    say(f"Reading a column of 0 and 1 for each class: {some_of(labels.values(), limit=9)}.")
    if not syntax.is_exclusive:
        _mention_doubts(names, columns, classes)

    def cell(row: int) -> str:
        """Zeros say that an image has none of the classes, and blanks that nobody looked."""
        own = [labels[at] for at in chosen[row] if at in labels]
        has_only_zeros = not chosen[row] and any(columns[at][row] for at in labels)
        return json.dumps(own) if own or has_only_zeros else ""

    return [(line, [cell(row), *cells]) for row, (line, cells) in enumerate(lines)]


def _mention_doubts(
    names: Sequence[str], columns: dict[int, list[str]], classes: list[int]
) -> None:
    """Where classes do not rule each other out, nothing else would show a misreading."""
    if others := [names[at] for at in columns if at not in classes and "1" in columns[at]]:
        say(f"Not reading {some_of(others)} as a class, since it holds more than 0 and 1.")
    rows = zip(*(columns[at] for at in classes), strict=True)
    if partial := sum("" in marks and "0" in marks for marks in rows):
        say(f"Warning: in {counted(partial, 'row')} with a 0, the blank cells are read as 0 too.")


def _mark(cell: str) -> str:
    """1, 0 or a blank, however the cell spells it; or else the cell's text."""
    text = cell.strip().lower()
    number = _NUMBER.fullmatch(text)
    return number[1] if number else _WORDS.get(text, text)


def _class_names(names: dict[int, str]) -> dict[int, str]:
    """The columns' classes. pandas's get_dummies names them label_cat, label_dog and so on."""
    prefixes = {name.partition("_")[0] for name in names.values()}
    if len(prefixes) == 1 and plain(prefixes.pop()) in LABEL_NAMES:
        names = {at: name.partition("_")[2] for at, name in names.items()}
    return {at: name for at, name in names.items() if plain(name) not in UNLABELLED_NAMES}
