"""The rows of a label file: CSV, TSV, Excel or JSON lines. Every cell stays text."""

import csv
import json
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fewlabel.data.images.kinds import EXTENSIONS, is_image
from fewlabel.data.labels.columns import Columns
from fewlabel.data.labels.tables import unprotect
from fewlabel.errors import InputError, first_line, some_of

MOST_BYTES = 500_000_000  # of the file, unzipped
MOST_ROWS = 5_000_000
_DELIMITERS = ",;\t"
_LONGEST_LINE = 1_000_000
_HEADER_ROWS = 100_000  # a sheet that was sorted with its header may have it far down
_MOST_EXCEL_COLUMNS = 256

# In order of preference. The vague ones may hold a row's number; pandas leaves that name blank.
_VAGUE_NAMES = ("imageid", "id", "name", "")
_PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "fname", "file", "imagefile"),
    *("imagefilename", "imagename", "image", "img", "photo", *_VAGUE_NAMES),
)
EXCEL_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
_SWALLOWED_ROW = re.compile(rf"\n.*({'|'.join(map(re.escape, EXTENSIONS))})[,;\t]", re.IGNORECASE)
_LABEL_NAMES = ("label", "labels", "classname", "class", "category", "target")

_Line = tuple[int, list[str]]  # its number, and its cells


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    path: str
    label: str
    group: str = ""


@dataclass(frozen=True)
class Header:
    width: int
    path: int
    label: int
    group: int | None
    is_vague: bool  # about the paths

    def path_column(self, cells: Sequence[str]) -> int:
        if self.is_vague and not is_image(_cell(cells, self.path).strip()):
            return next((at for at, cell in enumerate(cells) if is_image(cell.strip())), self.path)
        return self.path

    def path_in(self, cells: Sequence[str]) -> str:
        return unprotect(_cell(cells, self.path_column(cells)))


class NoHeader(InputError):
    """The file has no columns of paths and labels."""


@dataclass(frozen=True)
class _Table:
    reading: int  # which of the file's readings has it
    line: int  # of the header
    header: Header
    rows: Iterator[_Line]


def read_rows(source: Path, columns: Columns) -> Iterator[Row]:
    """The rows that have a label."""
    try:
        with closing(_tables(source, columns)) as tables:
            table = next(tables)
            yield from _labelled(source, table.rows, table.header)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"{source} is not a UTF-8 CSV file ({first_line(error)}). "
            "Save it as 'CSV UTF-8' or as .xlsx."
        ) from error


def text_layout(source: Path, columns: Columns) -> tuple[str, int, Header]:
    """The delimiter of a text file that `read_rows` accepts, its header's line, and that header."""
    table = next(_tables(source, columns))
    return _DELIMITERS[table.reading], table.line, table.header


def _tables(source: Path, columns: Columns) -> Generator[_Table, None, None]:
    """The best first. A workbook stays open only as long as this generator does."""
    first_rows = []
    # A blank name is a last resort: a title that says "Labels" may follow a blank cell too.
    for blank_will_do in (False, True):
        for reading, lines in enumerate(_readings(source)):
            above: list[_Line] = []
            for line, cells in islice(lines, _HEADER_ROWS):
                header = _find_columns(cells, columns, f"{source}, line {line}")
                if header and (blank_will_do or cells[header.path].strip()):
                    # Above it there may be a title; or rows, if it was sorted with them.
                    rows = [e for e in above if is_image(_cell(e[1], header.path).strip())]
                    yield _Table(reading, line, header, chain(rows, lines))
                above.append((line, cells))
            first_rows += [cells for _, cells in above[:5]]
    widest = [cell[:40] for cell in max(first_rows, key=len, default=[])]
    raise NoHeader(
        f"{source} has no header row with the columns {columns.path or 'path'!r} and "
        f"{columns.label or 'label'!r}; it starts with {some_of(widest, limit=8) or 'nothing'}. "
        "Start it with the line path,label, or name its own with --path-column and --label-column."
    )


def _readings(source: Path) -> Iterator[Iterator[_Line]]:
    """Each way to see the file as a table: its sheets, or the usual delimiters."""
    _require_small(source, source.stat().st_size)
    if source.suffix.lower() in (".xlsx", ".xlsm"):
        yield from _sheets(source)
    elif source.suffix.lower() == ".jsonl":
        yield _json_lines(source)
    else:
        for delimiter in _DELIMITERS:
            reader = csv.reader(_text_lines(source), delimiter=delimiter, skipinitialspace=True)
            yield ((reader.line_num, cells) for cells in reader)


def _find_columns(cells: Sequence[str], columns: Columns, place: str) -> Header | None:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    names = [plain(cell) for cell in cells]
    wanted: Sequence[str] = (plain(columns.label),) if columns.label else _LABEL_NAMES
    labels = [at for at, name in enumerate(names) if name in wanted]
    labels = [at for at in labels if names[at] == wanted[0]] or labels
    others = [name if at not in labels else None for at, name in enumerate(names)]
    wanted = (plain(columns.path),) if columns.path else _PATH_NAMES
    path = next((others.index(name) for name in wanted if name in others), None)
    # Of the blank names, only the first column's can be pandas's index.
    if not labels or path is None or (path and not names[path]):
        return None
    if len(labels) > 1:
        raise InputError(
            f"{place}: the columns {some_of(cells[at] for at in labels)} could each be the label. "
            "Name one with --label-column, or rename the others."
        )
    group = others.index("group") if "group" in others else None
    is_vague = not columns.path and names[path] in _VAGUE_NAMES
    return Header(len(cells), path, labels[0], group, is_vague)


def _labelled(source: Path, lines: Iterable[_Line], header: Header) -> Iterator[Row]:
    for line, cells in lines:
        if line > MOST_ROWS:
            raise InputError(f"{source} has over {MOST_ROWS:,} rows. Keep the labelled ones.")
        path, label = header.path_in(cells), unprotect(_cell(cells, header.label))
        if label in EXCEL_ERRORS:
            raise InputError(
                f"{source}, line {line}: the label is a spreadsheet's error, {label}. "
                "Correct it, or leave it blank."
            )
        if any(cells[header.width :]):
            raise InputError(
                f"{source}, line {line} has more cells than the header. Name every column, and "
                "put quotes around a path or label that holds the delimiter."
            )
        if "\n" in path.strip() + label.strip() or _SWALLOWED_ROW.search("\0".join(cells)):
            raise InputError(
                f"{source}, line {line}: a cell in the row for {path[:60]!r} runs over several "
                "lines. Close the quote, or remove the line break."
            )
        if label.strip():
            yield Row(
                line,
                path,
                label,
                "" if header.group is None else _cell(cells, header.group).strip(),
            )


def _cell(cells: Sequence[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _text_lines(source: Path) -> Iterator[str]:
    with source.open(encoding="utf-8-sig") as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise InputError(
                    f"{source} has a line of over {_LONGEST_LINE:,} characters. "
                    "Give a table with one image on each line."
                )
            yield line


def _json_lines(source: Path) -> Iterator[_Line]:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(islice(_text_lines(source), MOST_ROWS + 1), start=1):
            try:
                if text.strip():
                    yield line, {**json.loads(text, parse_int=str, parse_float=str)}
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(
                    f"{source}, line {line} is not a JSON object. Write each line as "
                    '{"file_name": "a.jpg", "label": "cat"}.'
                ) from error

    def text(value: Any) -> str:
        if isinstance(value, list | dict):
            return "\n".join(map(str, value))  # several labels are refused as several lines are
        return "" if value is None or value != value else str(value)  # pandas may write NaN

    keys = list(islice(dict.fromkeys(key for _, record in records() for key in record), 256))
    yield 0, keys
    yield from ((line, [text(record.get(key)) for key in keys]) for line, record in records())


def _sheets(source: Path) -> Iterator[Iterator[_Line]]:
    from openpyxl import load_workbook

    def lines(values: Any, formulas: Any) -> Iterator[_Line]:
        def rows(sheet: Any) -> Any:
            sheet.reset_dimensions()  # some programs state them wrongly
            return islice(sheet.iter_rows(), MOST_ROWS + 1)

        try:
            for line, (row, written) in enumerate(
                zip(rows(values), rows(formulas), strict=True), 1
            ):
                cells = [*map(_shown, row[:_MOST_EXCEL_COLUMNS], written)]
                yield line, cells + [""] * (_MOST_EXCEL_COLUMNS - len(cells))
        except Exception as error:
            raise _damaged(source, error) from error

    try:
        with zipfile.ZipFile(source) as archive:
            _require_small(source, sum(entry.file_size for entry in archive.infolist()))
        books = [load_workbook(source, read_only=True, data_only=only) for only in (True, False)]
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML readers
        raise _damaged(source, error) from error
    with closing(books[0]), closing(books[1]):
        for values, formulas in zip(books[0].worksheets, books[1].worksheets, strict=True):
            if values.sheet_state == "visible":
                yield lines(values, formulas)


def _shown(cell: Any, written: Any) -> str:
    """The text that Excel shows. A formula that it never computed is the text that was typed."""
    value = written.value if cell.value is None and cell.data_type == "n" else cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        digits = cell.number_format if re.fullmatch("0+", cell.number_format) else ""
        return str(int(value)).zfill(len(digits))
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def _require_small(source: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{source} holds {size // 10**6:,} MB, and the limit is {MOST_BYTES // 10**6} MB. "
            "Keep only the labelled rows, and the columns of paths and labels."
        )


def _damaged(source: Path, error: Exception) -> InputError:
    return InputError(
        f"{source} cannot be read as an Excel workbook ({first_line(error)}). "
        "Save it again as .xlsx without a password, or as 'CSV UTF-8'."
    )
