"""A CSV copy of labels that the page cannot write: class folders, a workbook or an export.

Its column `imported` has what the original said. So the copy can follow later changes to the
original, and still keep the answers that were given on the page.
"""

import csv
from contextlib import closing
from pathlib import Path

from fewlabel.data.columns import Columns
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import read_labels
from fewlabel.data.labels.sheets import text_layout
from fewlabel.data.labels.tables import unprotect, write_table
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say, silence

_COLUMNS = ("path", "label", "group", "chosen", "imported")

Rows = dict[str, dict[str, str]]  # each image's cells, by column


def update_copy(copy: Path, source: Path, images: Images, folder: Path, columns: Columns) -> None:
    """Make the `copy` of `source`, or bring it up to date. The original is never written."""
    labelled = read_labels(source, images, folder, columns)
    if outside := [name for name in labelled.labels if name not in images]:
        raise InputError(
            f"{source} has images outside {folder}, such as {some_of(outside, limit=1)}, and the "
            "page shows only those inside. Move its class folders there, and name them again."
        )
    before = _rows_of(copy, source) if copy.exists() else {}
    rows = {name: dict(row) for name, row in before.items()}
    for name, chosen in _blank_rows(source).items():
        if name in images:
            rows.setdefault(name, {"path": name, "chosen": chosen})
    for name in dict.fromkeys([*rows, *labelled.labels]):
        row, label = rows.setdefault(name, {"path": name}), labelled.labels.get(name, "")
        was, is_ours = row.get("imported", ""), row.get("label", "") != row.get("imported", "")
        if label and label != was:
            row.update(label=label, imported=label)
            for column, cells in (("group", labelled.groups), ("chosen", labelled.chosen)):
                row[column] = cells.get(name, row.get(column, ""))
        elif was and not label and (name not in images or not is_ours):  # it was moved, say
            del rows[name]
    if rows != before or not copy.exists():
        header = [*dict.fromkeys([*_COLUMNS, *(name for row in rows.values() for name in row)])]
        with silence():  # its advice on accents is for other commands
            write_table(copy, header, ([row.get(c, "") for c in header] for row in rows.values()))
    say(f"{source} stays as it is. Its labels are copied to {copy}: give that file to `fit`.")


def _rows_of(copy: Path, source: Path) -> Rows:
    delimiter = text_layout(copy, Columns())[0]
    with copy.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, delimiter=delimiter, restval="")
        if not {*_COLUMNS} <= {*(reader.fieldnames or ())}:
            raise InputError(f"{copy} is in the way of a copy of {source}. Rename it.")
        rows = [{name: unprotect(cell) for name, cell in row.items() if name} for row in reader]
    return {row["path"]: row for row in rows}


def _blank_rows(source: Path) -> dict[str, str]:
    """The images of a workbook that `suggest` wrote, in order, with how each was chosen."""
    if source.suffix.lower() != ".xlsx" or source.is_dir():
        return {}
    from openpyxl import load_workbook

    with closing(load_workbook(source, read_only=True, data_only=True)) as workbook:
        lines = workbook.worksheets[0].iter_rows(values_only=True)
        header = next(lines, ())
        rows = [dict(zip(header, line, strict=False)) for line in lines if "chosen" in header]
    return {str(row.get("path")): str(row.get("chosen") or "") for row in rows}
