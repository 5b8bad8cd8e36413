"""Tables with a column of 0 and 1 for each class."""

import json
from collections.abc import Sequence

from fewlabel.data.labels.columns import LABEL_NAMES, UNLABELLED_NAMES, VAGUE_NAMES, plain
from fewlabel.data.labels.header import Header, Line, cell_at
from fewlabel.data.labels.values import MISSING
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say

_YES = {"1", "1.0", "true"}
_NO = {"0", "0.0", "false"}
_BLANK = {"", *map(str.lower, MISSING)}
_NO_CLASSES = (*VAGUE_NAMES, "index", "unnamed:0", "group")


def with_label_column(
    names: Sequence[str], lines: Sequence[Line], header: Header, place: str
) -> list[Line] | None:
    """The lines with their classes in a new first cell, or None if the table is of another kind.

    `header` is that of the result, and `place` names the table up to a line's number.
    """
    columns = {
        at: [cell_at(cells, at).strip().lower() for _, cells in lines]
        for at, name in enumerate(names)
        if at + 1 != header.path and plain(name) not in _NO_CLASSES
    }
    marks = {at: set(cells) - _BLANK for at, cells in columns.items()}
    classes = [at for at in columns if marks[at] and marks[at] <= _YES | _NO]
    if not classes:
        return None
    chosen = [[at for at in classes if columns[at][row] in _YES] for row in range(len(lines))]
    for at in (at for at in columns if at not in classes and marks[at] & _NO):
        # A column that is set only where no class is, is a class with a mistyped cell.
        rows = [row for row, cell in enumerate(columns[at]) if cell not in _NO | _BLANK]
        if not any(chosen[row] for row in rows):
            row = next(row for row in rows if columns[at][row] not in _YES)
            raise InputError(
                f"{place} {lines[row][0]}: {names[at]!r} is {columns[at][row][:40]!r}. With a "
                "column for each class, write 0 or 1."
            )
    if len(classes) < 2:
        return None
    labels = _class_names({at: names[at].strip() for at in classes})
    say(f"Reading a column of 0 and 1 for each class: {some_of(labels.values(), limit=9)}.")
    return [
        (line, [json.dumps([labels[at] for at in own if at in labels]), *cells])
        for (line, cells), own in zip(lines, chosen, strict=True)
    ]


def _class_names(names: dict[int, str]) -> dict[int, str]:
    """The columns' classes. pandas's get_dummies names them label_cat, label_dog and so on."""
    prefixes = {name.partition("_")[0] for name in names.values()}
    if len(prefixes) == 1 and plain(prefixes.pop()) in LABEL_NAMES:
        names = {at: name.partition("_")[2] for at, name in names.items()}
    return {at: name for at, name in names.items() if plain(name) not in UNLABELLED_NAMES}
