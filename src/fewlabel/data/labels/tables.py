"""CSV files and workbooks whose cells stay text in a spreadsheet, and read back unchanged."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fewlabel.runtime.files import atomic
from fewlabel.runtime.progress import say

# What a spreadsheet would run as a formula, with any apostrophes already before it. A plain
# negative number is harmless, and is a common class name. A leading space would be lost on reading.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)'*[=+\-@\t\r ]")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ROWS_A_SHEET = 2**20 - 1  # Excel's limit, less the header
_DECIMALS = 4

Cell = str | int | float


def protect(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]], *, delimiter: str = ","
) -> None:
    """An Excel workbook if `path` ends in .xlsx, and otherwise CSV in UTF-8."""
    rows = list(rows)
    if path.suffix.lower() == ".xlsx":
        _write_workbook(path, header, rows)
        return
    with (
        atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(header)
        writer.writerows([_text(cell) for cell in row] for row in rows)
    # A byte-order mark would tell Excel, but would spoil the first name for other programs.
    if not all(str(cell).isascii() for row in rows for cell in row):
        say(
            f"{path} has accents or other letters that Excel garbles, unless the file is imported "
            "as UTF-8. For Excel, `predict`, `suggest` and `search` take --out FILE.xlsx. "
            "Keep to CSV for a file that `label` is to open."
        )


def _text(cell: Cell) -> str:
    return f"{cell:.{_DECIMALS}f}" if isinstance(cell, float) else protect(str(cell))


def _write_workbook(path: Path, header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def written(cell: Cell) -> object:
        if not isinstance(cell, str):
            return round(cell, _DECIMALS)
        # No text is run here, so only what reading would change is protected.
        text = cell if cell.startswith(("=", "+", "-", "@")) else protect(cell)
        typed = WriteOnlyCell(sheet, _NOT_IN_XML.sub("\ufffd", text) or None)
        typed.number_format = "@"  # so that a label typed as 1-2 does not become a date
        if text:
            typed.data_type = "s"
        return typed

    workbook = Workbook(write_only=True)
    for start in range(0, max(len(rows), 1), _ROWS_A_SHEET):
        sheet = workbook.create_sheet()
        for row in (header, *rows[start : start + _ROWS_A_SHEET]):
            sheet.append([written(cell) for cell in row])
    with atomic(path) as scratch:
        workbook.save(scratch)
