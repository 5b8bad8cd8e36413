"""Which columns of a table hold the paths and labels, or a 0 or 1 for each class."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fewlabel.data.images.kinds import is_image
from fewlabel.data.labels.columns import (
    LABEL_NAMES,
    PATH_NAMES,
    UNLABELLED_NAMES,
    VAGUE_NAMES,
    WAYS_CHOSEN,
    Columns,
    plain,
)
from fewlabel.data.labels.syntax import LabelSyntax
from fewlabel.data.labels.tables import unprotect
from fewlabel.data.labels.values import MISSING
from fewlabel.errors import InputError, counted, some_of
from fewlabel.runtime.progress import say

# What Label Studio writes beside the answers, whose column has the name that the project chose.
_BOOKKEEPING = (
    *("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement", "state"),
    *("url", "imageurl", "group", "chosen", "previouslabel", *PATH_NAMES, *VAGUE_NAMES),
)

Line = tuple[int, list[str]]  # its number, and its cells
_NUMBER = re.compile(r"([01])(?:[.,]0+)?(?:e\+?0+)?")  # as spreadsheets and numpy.savetxt write it
_WORDS = {"true": "1", "false": "0"} | dict.fromkeys(map(str.lower, MISSING), "")
_NO_CLASSES = (*VAGUE_NAMES, "index", "unnamed:0", "group")
_MOST_MISTYPED = 0.25  # of a class's cells; with more, the column holds something else


@dataclass(frozen=True)
class Header:
    width: int
    path: int
    label: int
    group: int | None
    chosen: int | None
    is_vague: bool  # about the paths

    def path_column(self, cells: Sequence[str]) -> int:
        if self.is_vague and not is_image(cell_at(cells, self.path).strip()):
            return next((at for at, cell in enumerate(cells) if is_image(cell.strip())), self.path)
        return self.path

    def path_in(self, cells: Sequence[str]) -> str:
        return unprotect(cell_at(cells, self.path_column(cells)))

    def chosen_in(self, cells: Sequence[str]) -> str:
        how = "" if self.chosen is None else plain(cell_at(cells, self.chosen))
        return how if how in WAYS_CHOSEN else ""


def find_columns(cells: Sequence[str], columns: Columns, place: str) -> Header | None:
    """The header that these cells make, or None if they name no paths and labels."""
    names = [plain(cell) for cell in cells]
    labels = _label_columns(names, columns)
    others = [name if at not in labels else None for at, name in enumerate(names)]
    wanted = (plain(columns.path),) if columns.path else (*PATH_NAMES, *VAGUE_NAMES)
    path = next((others.index(name) for name in wanted if name in others), None)
    # Of the blank names, only the first column's can be pandas's index.
    if not labels or path is None or (path and not names[path]):
        return None
    if len(labels) > 1:
        raise InputError(
            f"{place}: the columns {some_of(cells[at] for at in labels)} could each be the label. "
            "Name one with --label-column, or rename the others."
        )
    group, chosen = (others.index(n) if n in others else None for n in ("group", "chosen"))
    is_vague = not columns.path and names[path] in VAGUE_NAMES
    return Header(len(cells), path, labels[0], group, chosen, is_vague)


def cell_at(cells: Sequence[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _label_columns(names: Sequence[str], columns: Columns) -> list[int]:
    if columns.label:
        return [at for at, name in enumerate(names) if name == plain(columns.label)]
    for wanted in (LABEL_NAMES[:1], LABEL_NAMES, ("choice", "choices")):
        if found := [at for at, name in enumerate(names) if name in wanted]:
            return found
    if "annotationid" not in names:
        return []
    known = (*_BOOKKEEPING, plain(columns.path or ""))
    return [at for at, name in enumerate(names) if name not in known]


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
