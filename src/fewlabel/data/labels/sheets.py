"""The rows of a label file: CSV, TSV, Excel, JSON or CVAT's XML. Every cell stays text."""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fewlabel.data.columns import CONFIRMED_TOGETHER, SUGGESTED, Columns
from fewlabel.data.images.kinds import EXTENSIONS, is_image
from fewlabel.data.labels.exports import (
    MOST_EXPORT_BYTES,
    Record,
    cvat_records,
    json_records,
    require_agreement,
    with_nested,
)
from fewlabel.data.labels.header import Header, Line, cell_at, find_columns, with_label_column
from fewlabel.data.labels.kin import group_in, guess_group_column
from fewlabel.data.labels.tables import unprotect
from fewlabel.data.labels.values import is_blank, means_yes
from fewlabel.errors import InputError, counted, first_line, some_of
from fewlabel.runtime.progress import say

MOST_BYTES = 500_000_000  # of the file, unzipped
MOST_ROWS = 5_000_000
_DELIMITERS = ",;\t"
_LONGEST_LINE = 1_000_000
_HEADER_ROWS = 100_000  # a sheet that was sorted with its header may have it far down
_MOST_EXCEL_COLUMNS = 256
_TITLE_ROWS = 20  # above a header that names classes
_WORKBOOKS = (".xlsx", ".xlsm")
_EXPORTS = {".json": json_records, ".xml": cvat_records}

EXCEL_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
_SWALLOWED_ROW = re.compile(rf"\n.*({'|'.join(map(re.escape, EXTENSIONS))})[,;\t]", re.IGNORECASE)
_FRACTION = re.compile(r"0?[.,]\d+|1[.,]0+")
_MERGED_CELLS = re.compile(rb'mergeCell\s+ref="([A-Z]+\d+:[A-Z]+\d+)"')

_Readings = Callable[[], Iterable[Iterator[Line]]]  # gives each way to see a source as a table


@dataclass(frozen=True, slots=True)
class Row:
    """One name that an image was given. A cell with several makes a row for each."""

    line: int
    path: str
    label: str
    group: str = ""
    chosen: str = ""
    is_predicted: bool = False  # by a model
    is_checked: bool = False


class NoHeader(InputError):
    """The file has no columns of paths and labels."""


@dataclass(frozen=True)
class _Table:
    reading: int  # which of the file's readings has it
    line: int  # of the header
    header: Header
    rows: Iterator[Line]


def read_rows(source: Path, columns: Columns, *, one_hot: bool = True) -> list[Row]:
    """The rows that have a label. With `one_hot`, a column for each class will do."""
    try:
        rows = rows_of_table(partial(_readings, source, columns), source, columns, one_hot=one_hot)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"{source} is not a UTF-8 CSV file ({first_line(error)}). Save it as 'CSV UTF-8'."
        ) from error
    is_csv = source.suffix.lower() not in (*_WORKBOOKS, *_EXPORTS, ".jsonl")
    return _without_blanks_of_r(rows, source) if is_csv else rows


def rows_of_table(
    readings: _Readings, source: object, columns: Columns, *, one_hot: bool = True
) -> list[Row]:
    """The rows that have a label, in the first of the `readings` that has the columns."""
    with closing(_tables(readings, source, columns, one_hot=one_hot)) as tables:
        table = next(tables)
        return _rows(source, table.rows, table.header, columns)


def without_predictions(rows: Sequence[Row], source: object) -> Sequence[Row]:
    """The rows that a person gave. Among a model's they are its doubts and errors, so no sample."""
    own = [row for row in rows if not row.is_predicted]
    if len(own) == len(rows):
        return rows
    rule = (
        "A label with a `confidence` is the model's: clear that of each one that you have checked."
    )
    if not own:
        raise InputError(
            f"{source} has only a model's predictions, which can neither teach nor check one. "
            f"Give labels of your own. {rule}"
        )
    predicted = counted(len({row.line for row in rows if row.is_predicted}), "prediction")
    say(f"{source}: leaving out {predicted} of a model. {rule}")
    return [replace(row, chosen=row.chosen or SUGGESTED) for row in own]


def require_few_rows(source: object, count: int) -> None:
    if count > MOST_ROWS:
        raise InputError(f"{source} has over {MOST_ROWS:,} rows. Keep the labelled ones.")


def text_layout(source: Path, columns: Columns) -> tuple[str, int, Header]:
    """The delimiter of a text file that `read_rows` accepts, its header's line, and that header."""
    table = next(_tables(partial(_readings, source, columns), source, columns, one_hot=False))
    return _DELIMITERS[table.reading], table.line, table.header


def row_unit(source: object) -> str:
    """What the numbers of this source's rows count."""
    is_text = isinstance(source, Path) and source.suffix.lower() not in (".json", ".geojson")
    return "line" if is_text else "item"


def _tables(
    readings: _Readings, source: object, columns: Columns, *, one_hot: bool
) -> Generator[_Table, None, None]:
    """The best first. A workbook stays open only as long as this generator does."""
    first_rows = []
    # A blank name is a last resort: a title that says "Labels" may follow a blank cell too.
    for blank_will_do in (False, True):
        for reading, lines in enumerate(readings()):
            above: list[Line] = []
            for line, cells in islice(lines, _HEADER_ROWS):
                place = f"{source}, line {line}" if line > 0 else str(source)
                header = find_columns(cells, columns, place)
                if header and (blank_will_do or cells[header.path].strip()):
                    # Above it there may be a title; or rows, if it was sorted with them.
                    rows = [e for e in above if is_image(cell_at(e[1], header.path).strip())]
                    yield _Table(reading, line, header, chain(rows, lines))
                above.append((line, cells))
            first_rows += [cells for _, cells in above[:5]]
    if one_hot and not columns.label:
        yield from _one_hot_tables(readings, source, columns)
    widest = [cell[:40] for cell in max(first_rows, key=len, default=[])]
    raise NoHeader(
        f"{source} has no header row with the columns {columns.path or 'path'!r} and "
        f"{columns.label or 'label'!r}; it starts with {some_of(widest, limit=8) or 'nothing'}. "
        "Start it with the line path,label, or name its own with --path-column and --label-column."
    )


def _one_hot_tables(readings: _Readings, source: object, columns: Columns) -> Iterator[_Table]:
    """Tables with a column for each class, as if they began with a column of labels."""
    for reading, lines in enumerate(readings()):
        for line, names in islice(lines, _TITLE_ROWS):
            # With "label" in front, a blank first name would not be taken for pandas's index.
            named = ["label", *(name or "id" for name in names[:1]), *names[1:]]
            header = find_columns(named, replace(columns, label="label"), str(source))
            if header and sum(map(bool, names)) > 1 + bool(names[0]):
                rows = list(lines)
                place = f"{source}, {row_unit(source)}"
                if labelled := with_label_column(names, rows, header, place, columns.syntax):
                    yield _Table(reading, line, header, iter(labelled))


def _readings(source: Path, columns: Columns) -> Iterator[Iterator[Line]]:
    """Each way to see the file as a table: its sheets, or the usual delimiters."""
    if not source.is_file():
        raise InputError(f"{source} is a stream, and labels are read twice. Save them to a file.")
    suffix = source.suffix.lower()
    most = min(MOST_BYTES, MOST_EXPORT_BYTES) if suffix in _EXPORTS else MOST_BYTES
    _require_small(source, source.stat().st_size, most)
    if suffix in _WORKBOOKS:
        yield from _sheets(source)
        return
    if suffix in _EXPORTS:
        yield _record_lines(_EXPORTS[suffix](source, columns).copy)
        return
    require_few_rows(source, _line_count(source))
    if suffix == ".jsonl":
        yield _record_lines(partial(_json_lines, source, columns))
        return
    for delimiter in _DELIMITERS:
        reader = csv.reader(_text_lines(source), delimiter=delimiter, skipinitialspace=True)
        yield ((reader.line_num, cells) for cells in reader)


def _rows(source: object, lines: Iterable[Line], header: Header, columns: Columns) -> list[Row]:
    start, rows, is_from_model = f"{source}, {row_unit(source)}", [], header.is_from_predict
    notes, note_columns = dict[str, list[str]](), header.notes  # each path's label, and its notes
    first_answers: dict[str, set[str]] = {}
    for line, cells in lines:
        if cells == header.titles:  # as where two files were joined
            continue
        path, confidence = header.path_in(cells), cell_at(cells, header.confidence)
        if not (names := _names_in(cells, path, header, columns, f"{start} {line}")):
            continue
        if "annotationid" in header.others:
            require_agreement(first_answers.setdefault(path, {*names}), {*names}, f"{start} {line}")
        is_from_model = is_from_model or bool(_FRACTION.fullmatch(confidence.strip()))
        about = header.group_in(cells), header.chosen_in(cells), not is_blank(confidence)
        is_checked = means_yes(header.cell(cells, "checked"))
        rows += [Row(line, path, name, *about, is_checked) for name in names]
        if note_columns and header.groups in ([], ["group"]):
            notes[path] = [str(names), *(cell_at(cells, at) for at in note_columns)]
    if header.confidence is not None and not is_from_model:  # a person's, such as high or 3
        rows = [replace(row, is_predicted=False) for row in rows]
    return _with_guessed_groups(rows, [header.titles[at] for at in note_columns], notes)


def _names_in(
    cells: list[str], path: str, header: Header, columns: Columns, place: str
) -> list[str]:
    """What a row's label names. A row that cannot have been meant so is refused."""
    label = unprotect(cell_at(cells, header.label))
    if "annotationid" in header.others:  # in Label Studio's tables
        if not is_blank(header.cell(cells, "annotationid")):
            label = label or "[]"  # nothing was ticked
        elif label.strip() and not columns.label:
            raise InputError(
                f"{place}: nobody annotated this task, so its {header.titles[header.label]!r} was "
                "imported with it. Export as JSON, which keeps people's answers apart, or name "
                "that field with --label-column."
            )
    names = columns.syntax.names_in(label, place)
    if errors := [name for name in names if name in EXCEL_ERRORS]:
        raise InputError(
            f"{place}: the label is a spreadsheet's error, {errors[0]}. "
            "Correct it, or leave it blank."
        )
    if any(cells[len(header.titles) :]):
        raise InputError(
            f"{place} has more cells than the header. Name every column, and "
            "put quotes around a path or label that holds the delimiter."
        )
    is_broken = any("\n" in text.strip() for text in (path, *names))
    if is_broken or _SWALLOWED_ROW.search("\0".join(cells)):
        raise InputError(
            f"{place}: a cell in the row for {path[:60]!r} runs over several "
            "lines. Close the quote, or remove the line break."
        )
    return [name for name in names if name.strip()]


def _with_guessed_groups(
    rows: list[Row], titles: list[str], notes: dict[str, list[str]]
) -> list[Row]:
    """`notes` has each path's label, and then its cells in the columns `titles`."""
    own = {row.path: notes[row.path] for row in rows if row.path in notes and not row.is_predicted}
    if not own or all(row.group and not row.group.startswith(CONFIRMED_TOGETHER) for row in rows):
        return rows
    labels, *cells = zip(*own.values(), strict=True)
    if not (title := guess_group_column(dict(zip(titles, cells, strict=True)), labels)):
        return rows
    at = 1 + titles.index(title)
    return [
        replace(row, group=group_in({"group": row.group, title: notes[row.path][at]}))
        for row in rows
    ]


def _without_blanks_of_r(rows: list[Row], source: Path) -> list[Row]:
    """R writes a blank as NA. It puts quotes around the text NA, and write.csv around all text."""
    if not (doubtful := {row.line for row in rows if row.label.strip() == "NA"}):
        return rows
    lines = enumerate(_text_lines(source), start=1)
    bare = {line for line, text in lines if line in doubtful and '"NA"' not in text}
    others = {row.label.strip() for row in rows} - {"NA"}
    are_numbers = len(others) > 1 and all(re.fullmatch(r"-?[\d.]+", other) for other in others)
    if bare and (are_numbers or next(_text_lines(source)).startswith('"')):
        say(f"{source}: reading NA as no label.")
        return [row for row in rows if row.line not in bare]
    if bare and len(others) > 1 and not all(other.isupper() for other in others):  # as in EU, NA
        raise InputError(
            f"{source}, line {min(bare)}: NA may be a class, or R's word for no label. Leave such "
            'cells blank (in R, with na = ""), or put quotes around a class: "NA".'
        )
    return rows


def _line_count(source: Path) -> int:
    """Far quicker than parsing the lines. Old Macs end them with a carriage return alone."""
    feeds = returns = 0
    with source.open("rb") as file:
        while part := file.read(1 << 20):
            feeds, returns = feeds + part.count(b"\n"), returns + part.count(b"\r")
    return max(feeds, returns)


def _text_lines(source: Path) -> Iterator[str]:
    with source.open(encoding="utf-8-sig") as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise InputError(
                    f"{source} has a line of over {_LONGEST_LINE:,} characters. "
                    "Give a table with one image on each line."
                )
            yield line


def _json_lines(source: Path, columns: Columns) -> Iterator[Record]:
    for line, text in enumerate(_text_lines(source), start=1):
        try:
            if text.strip():
                fields = {**json.loads(text, parse_int=str, parse_float=str)}
                yield line, with_nested(fields, columns.label)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{source}, line {line} is not a JSON object. Write each line as "
                '{"file_name": "a.jpg", "label": "cat"}.'
            ) from error


def _record_lines(records: Callable[[], Iterable[Record]]) -> Iterator[Line]:
    """A header of the records' keys, and then their values."""

    def text(value: Any) -> str:
        if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list):
            value = value[0]
        if isinstance(value, list | dict):
            return json.dumps(value)
        return "" if value is None or value != value else str(value)  # pandas may write NaN

    keys = list(islice(dict.fromkeys(key for _, record in records() for key in record), 256))
    yield 0, keys
    yield from ((line, [text(record.get(key)) for key in keys]) for line, record in records())


def _sheets(source: Path) -> Iterator[Iterator[Line]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(source) as archive:
            _require_small(source, sum(entry.file_size for entry in archive.infolist()), MOST_BYTES)
        books = [load_workbook(source, read_only=True, data_only=only) for only in (True, False)]
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML readers
        raise _damaged(source, error) from error
    with closing(books[0]), closing(books[1]):
        for values, formulas in zip(books[0].worksheets, books[1].worksheets, strict=True):
            if values.sheet_state == "visible":
                yield _sheet_lines(values, formulas, source)


def _sheet_lines(values: Any, formulas: Any, source: Path) -> Iterator[Line]:
    """A cell that is merged down over several rows is in each of them."""
    try:
        for sheet in (values, formulas):
            sheet.reset_dimensions()  # some programs state them wrongly
        starting, merged = _merged_ranges(values), dict[int, tuple[int, str]]()
        rows = zip(values.iter_rows(), formulas.iter_rows(), strict=True)
        for line, (row, written) in enumerate(rows, start=1):
            require_few_rows(source, line)
            cells = [*map(_shown, row[:_MOST_EXCEL_COLUMNS], written)]
            cells += [""] * (_MOST_EXCEL_COLUMNS - len(cells))
            merged |= {at: (last, cells[at]) for at, last in starting.get(line, ())}
            for at, (last, text) in merged.items():
                cells[at] = text if line <= last else cells[at]
            yield line, cells
    except InputError:
        raise
    except Exception as error:
        raise _damaged(source, error) from error


def _merged_ranges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """The column and last line of each merged range, by its first line."""
    from openpyxl.utils import range_boundaries

    found: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as xml:  # openpyxl lists them only if it loads every cell at once
        for reference in _MERGED_CELLS.findall(xml.read()):
            left, top, _, bottom = range_boundaries(reference.decode())
            if left and top and bottom and left <= _MOST_EXCEL_COLUMNS:
                found.setdefault(top, []).append((left - 1, bottom))
    return found


def _shown(cell: Any, written: Any) -> str:
    """The text that Excel shows. A formula that it never computed is the text that was typed."""
    value = written.value if cell.value is None and cell.data_type == "n" else cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        digits = cell.number_format if re.fullmatch("0+", cell.number_format) else ""
        return str(int(value)).zfill(len(digits))
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def _require_small(source: Path, size: int, most: int) -> None:
    if size > most:
        raise InputError(
            f"{source} holds {size // 10**6:,} MB, and the limit is {most // 10**6} MB. "
            "Keep only the labelled rows, and the columns of paths and labels."
        )


def _damaged(source: Path, error: Exception) -> InputError:
    return InputError(
        f"{source} cannot be read as an Excel workbook ({first_line(error)}). "
        "Save it again as .xlsx without a password, or as 'CSV UTF-8'."
    )
