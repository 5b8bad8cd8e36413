"""Which columns of a table hold the paths and labels, or a 0 or 1 for each class."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fewlabel.data.columns import (
    FOLDER_NAMES,
    LABEL_NAMES,
    PATH_NAMES,
    VAGUE_NAMES,
    WAYS_CHOSEN,
    Columns,
    plain,
)
from fewlabel.data.images.kinds import is_image
from fewlabel.data.label_syntax import LabelSyntax
from fewlabel.data.labels.kin import group_columns, group_in
from fewlabel.data.labels.tables import unprotect
from fewlabel.data.labels.values import is_blank, means_unlabelled
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say

Line = tuple[int, list[str]]  # its number, and its cells

_CHOICE_NAMES = ("choice", "choices")  # of the question in Label Studio's templates
# What Label Studio and fewlabel write beside the answers.
_BOOKKEEPING = (
    *("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement", "history"),
    *("id", "imageid", "", "url", "imageurl", "chosen", "checked", "previouslabel", "confidence"),
    "anomalyscore",
)
_NO_CLASSES = (*VAGUE_NAMES, "index", "unnamed:0", "deleteflag")  # the last is Timelapse's
_NUMBER = re.compile(r"(-?1|0)(?:[.,]0+)?(?:e\+?0+)?")  # as spreadsheets and NumPy write it
_MOST_MISTYPED = 0.25  # of a class's cells; with more, the column holds something else


@dataclass(frozen=True)
class Header:
    titles: Sequence[str]  # as they are written
    path: int
    label: int
    others: dict[str, int]  # by their plain names
    is_vague: bool  # about the paths

    @cached_property
    def folder(self) -> int | None:
        return next((self.others[name] for name in FOLDER_NAMES if name in self.others), None)

    @cached_property
    def groups(self) -> list[str]:
        return group_columns(self.others)

    @cached_property
    def confidence(self) -> int | None:
        """The column that is filled in where the label is a model's, if there may be one."""
        is_another = "label" in self.others or "annotationid" in self.others
        if is_another and plain(self.titles[self.label]) != "label":
            return None  # the labels are a person's, beside the model's
        names = ("confidence", *filter(_is_predicts_own, self.others))
        return next((self.others[name] for name in names if name in self.others), None)

    @property
    def is_from_predict(self) -> bool:
        return self.confidence is not None and any(map(_is_predicts_own, self.others))

    @property
    def notes(self) -> list[int]:
        """The columns that mean nothing to fewlabel, or name folders."""
        return [at for name, at in self.others.items() if not is_bookkeeping(name)]

    def cell(self, cells: Sequence[str], name: str) -> str:
        return cell_at(cells, self.others.get(name))

    def path_column(self, cells: Sequence[str]) -> int:
        if self.is_vague and not is_image(cell_at(cells, self.path).strip()):
            return next((at for at, cell in enumerate(cells) if is_image(cell.strip())), self.path)
        return self.path

    def path_in(self, cells: Sequence[str]) -> str:
        file = unprotect(cell_at(cells, self.path_column(cells)))
        folder = unprotect(cell_at(cells, self.folder)).strip()
        if not file.strip() or is_blank(folder) or "/" in file or "\\" in file:
            return file
        return folder if is_image(folder) else f"{folder}/{file.strip()}"

    def group_in(self, cells: Sequence[str]) -> str:
        return group_in({name: self.cell(cells, name) for name in self.groups})

    def chosen_in(self, cells: Sequence[str]) -> str:
        how = plain(self.cell(cells, "chosen"))
        return how if how in WAYS_CHOSEN else ""


def find_columns(cells: Sequence[str], columns: Columns, place: str) -> Header | None:
    """The header that these cells make, or None if they name no paths and labels."""
    names = [plain(cell) for cell in cells]
    asked = plain(columns.label or "")
    wanted = (plain(columns.path),) if columns.path else (*PATH_NAMES, *VAGUE_NAMES)
    path = next((names.index(n) for n in wanted if n in names and (n != asked or not n)), None)
    # Of the blank names, only the first column's can be pandas's index.
    if path is None or (path and not names[path]):
        return None
    others = [at for at in range(len(names)) if at != path]
    if asked:
        labels = [at for at in others if names[at] == asked]
    elif "annotationid" in names:
        # In Label Studio's tables, nothing tells a person's answer from an imported field.
        labels = [at for at in others if not is_bookkeeping(names[at])]
        labels = [at for at in labels if names[at] in _CHOICE_NAMES] or labels
    else:
        labels = [at for at in usual_labels(names) if at != path]
    if not labels:
        return None
    label = only_label(labels, cells, place)
    rest = {names[at]: at for at in reversed(others) if at != label}
    return Header(cells, path, label, rest, not columns.path and names[path] in VAGUE_NAMES)


def usual_labels(names: Sequence[str]) -> list[int]:
    """The places of those plain names that are the likeliest to be a label's."""
    for wanted in (LABEL_NAMES[:1], LABEL_NAMES, _CHOICE_NAMES):
        if found := [at for at, name in enumerate(names) if name in wanted]:
            return found
    return []


def only_label(found: Sequence[int], titles: Sequence[str], place: object) -> int:
    if len(found) > 1:
        raise InputError(
            f"{place}: {some_of(titles[at] for at in found)} could each be the label. "
            "Name one with --label-column, or rename the others."
        )
    return found[0]


def is_bookkeeping(name: str) -> bool:
    """Whether a column of this plain name has a use other than to describe the image."""
    is_known = name in _BOOKKEEPING or name in PATH_NAMES
    return is_known or _is_predicts_own(name) or bool(group_columns([name]))


def cell_at(cells: Sequence[str], at: int | None) -> str:
    return cells[at] if at is not None and at < len(cells) else ""


def _is_predicts_own(name: str) -> bool:
    return name == "unfamiliar" or name.startswith("p:")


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
        if plain(name) not in (*header.groups, "confidence") and not _is_predicts_own(plain(name))
    }
    for row in range(len(lines)):  # scikit-learn gives an unlabelled row -1 for every class
        if not any(marks[row] in ("0", "1") for marks in columns.values()):
            for marks in columns.values():
                marks[row] = "" if marks[row] == "-1" else marks[row]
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
        # Where classes do not rule each other out, nothing else would show a misreading.
        if others := [names[at] for at in columns if at not in classes and "1" in columns[at]]:
            say(f"Not reading {some_of(others)} as a class, since it holds more than 0 and 1.")
        for row, (line, _) in enumerate(lines):
            if {"", "0"} <= {columns[at][row] for at in classes}:
                raise InputError(
                    f"{place} {line} has a 0 for some classes and a blank for others, which may "
                    "be absent or unknown. Fill in the whole row, or leave it all blank."
                )

    def cell(row: int) -> str:
        """Zeros say that an image has none of the classes, and blanks that nobody looked."""
        own = [labels[at] for at in chosen[row] if at in labels]
        has_only_zeros = not chosen[row] and any(columns[at][row] for at in labels)
        return json.dumps(own) if own or has_only_zeros else ""

    return [(line, [cell(row), *cells]) for row, (line, cells) in enumerate(lines)]


def _mark(cell: str) -> str:
    """1, 0, -1 or a blank, however the cell spells it; or else the cell's text."""
    text = "" if is_blank(cell) else cell.strip().lower()
    number = _NUMBER.fullmatch(text)
    return number[1] if number else {"true": "1", "false": "0"}.get(text, text)


def _class_names(names: dict[int, str]) -> dict[int, str]:
    """The columns' classes. pandas's get_dummies names them label_cat, label_dog and so on."""
    prefixes = {name.partition("_")[0] for name in names.values()}
    if len(prefixes) == 1 and plain(prefixes.pop()) in LABEL_NAMES:
        names = {at: name.partition("_")[2] for at, name in names.items()}
    return {at: name for at, name in names.items() if not means_unlabelled(name)}
