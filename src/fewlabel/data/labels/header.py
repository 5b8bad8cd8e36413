"""Finding the columns of paths and labels in a table's header."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewlabel.data.images.kinds import is_image
from fewlabel.data.labels.columns import (
    LABEL_NAMES,
    PATH_NAMES,
    VAGUE_NAMES,
    WAYS_CHOSEN,
    Columns,
    plain,
)
from fewlabel.data.labels.tables import unprotect
from fewlabel.errors import InputError, some_of

# What Label Studio writes beside the answers, whose column has the name that the project chose.
_BOOKKEEPING = (
    *("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement", "state"),
    *("url", "imageurl", "group", "chosen", "previouslabel", *PATH_NAMES, *VAGUE_NAMES),
)

Line = tuple[int, list[str]]  # its number, and its cells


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
