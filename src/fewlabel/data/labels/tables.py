"""CSV files whose cells stay text in a spreadsheet, and read back unchanged."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fewlabel.runtime.files import atomic

# What a spreadsheet would run as a formula, with any apostrophes already before it. A plain
# negative number is harmless, and is a common class name. A leading space would be lost on reading.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)'*[=+\-@\t\r ]")


def protect(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unprotect(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[str]], *, delimiter: str = ","
) -> None:
    with (
        atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(header)
        writer.writerows([protect(cell) for cell in row] for row in rows)
