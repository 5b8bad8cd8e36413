"""A user's CSV file of labels, changed one answer at a time. Other rows keep their very bytes."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fewlabel.data.images.origins import Images, stamp
from fewlabel.data.labels.columns import Columns
from fewlabel.data.labels.header import Header
from fewlabel.data.labels.labelled import Labelled, read_labels, spelling
from fewlabel.data.labels.matching import Matcher, composed
from fewlabel.data.labels.sheets import EXCEL_ERRORS, NoHeader, text_layout
from fewlabel.data.labels.tables import protect, write_table
from fewlabel.data.labels.values import MISSING, one_label, restored
from fewlabel.errors import InputError
from fewlabel.runtime.files import atomic

_BYTE_ORDER_MARK = "\ufeff"
_LONGEST_CLASS = 200


@dataclass(frozen=True)
class _Record:
    text: str
    cells: list[str]


@dataclass(frozen=True)
class _Answer:
    row: _Record
    blank: _Record | None  # the row that it replaced


def can_name(name: str) -> bool:
    """Whether a row could hold this image's name, and be read back."""
    return not ({"\n", "\r"} & set(name) or any("\ud800" <= c <= "\udfff" for c in name))


class LabelFile:
    """Each change is on disk when its call returns. One that another program made is taken in."""

    labelled: Labelled  # replaced, never changed, so that another thread may read it
    classes: list[str]  # in the order that they first appear
    asked: list[str]  # the images whose row has a blank label, as `suggest` writes them
    _records: dict[int, _Record]  # by line
    _header: Header
    _header_at: int
    _path_at: int

    def __init__(self, path: Path, images: Images, folder: Path, columns: Columns) -> None:
        self.path, self._images, self._folder, self._columns = path, images, folder, columns
        self._given: dict[str, _Answer] = {}
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            names = (columns.path or "path", columns.label or "label")
            write_table(path, names, [], delimiter=delimiter)
        self._read()

    @property
    def added(self) -> int:
        return len(self._given.keys() & self.labelled.labels.keys())

    def refresh(self) -> None:
        if stamp(self.path) != self._stamp:
            self._read()

    def assign(
        self, names: Sequence[str], label: str, *, group: str = "", chosen: str = ""
    ) -> None:
        """A blank row that already has a `group`, or says how it was `chosen`, keeps that."""
        self.refresh()
        if taken := [n for n in names if self.labelled.labels.get(n, label) != label]:
            raise InputError(
                f"{taken[0]!r} is already labelled {self.labelled.labels[taken[0]]!r}. "
                f"To change that, edit {self.path.name}."
            )
        names = [name for name in names if name not in self.labelled.labels]
        records, header = dict(self._records), self._header
        if group and header.group is None:
            records[self._header_at] = self._record([*records[self._header_at].cells, "group"])
            header = replace(header, width=header.width + 1, group=header.width)
        if chosen and header.chosen is None:
            records[self._header_at] = self._record([*records[self._header_at].cells, "chosen"])
            header = replace(header, width=header.width + 1, chosen=header.width)
        given, places, groups, ways = {}, {}, {}, {}
        for name in names:
            places[name] = self._places.get(name, next(reversed(records)) + 1)
            blank = records.get(places[name])
            cells = [*(blank.cells if blank else ()), *[""] * header.width][: header.width]
            if not blank:
                cells[self._path_at] = protect(name)
            cells[header.label] = protect(label)
            if header.group is not None:
                cells[header.group] = cells[header.group].strip() or group
                groups[name] = composed(cells[header.group]).casefold()
            if header.chosen is not None:
                cells[header.chosen] = cells[header.chosen].strip() or chosen
                ways[name] = header.chosen_in(cells)
            records[places[name]] = self._record(cells)
            given[name] = _Answer(records[places[name]], blank)
        self._write(records)
        self._given |= given
        self._places |= places
        self._header = header
        self.classes = list(dict.fromkeys([*self.classes, label]))
        self.labelled = Labelled(
            self.labelled.images | {name: self._images[name] for name in names},
            self.labelled.labels | dict.fromkeys(names, label),
            self.labelled.groups | {name: own for name, own in groups.items() if own},
            self.labelled.chosen | {name: how for name, how in ways.items() if how},
        )

    def withdraw(self, names: Sequence[str]) -> None:
        """Take back answers that were given here. Labels that were in the file before stay."""
        self.refresh()
        records = dict(self._records)
        given = self._given.keys() & self._places.keys() & set(names)
        for name in given:
            answer, at = self._given[name], self._places[name]
            if records[at].cells != answer.row.cells:
                raise InputError(f"The row of {name!r} has been edited since. Change it there.")
            if answer.blank:
                records[at] = answer.blank
            else:
                del records[at]
        if not given:
            return
        self._write(records)
        self._given = {name: answer for name, answer in self._given.items() if name not in given}
        self._read()

    def _read(self) -> None:
        began = stamp(self.path)
        labelled = read_labels(self.path, self._images, self._folder, self._columns)
        try:
            self._delimiter, line, self._header = text_layout(self.path, self._columns)
        except NoHeader as error:
            raise InputError(
                f"{self.path} has a column for each class, and answers are written to one column. "
                "Give a new file, or one with the columns path,label."
            ) from error
        text = self.path.read_bytes().decode()
        self._mark = _BYTE_ORDER_MARK * text.startswith(_BYTE_ORDER_MARK)
        self._ending = "\r\n" if "\r\n" in text else "\n"
        self._records = dict(_records(text.removeprefix(self._mark), self._delimiter))
        self._header_at, (last, ending) = line, next(reversed(self._records.items()))
        if len([*_records(f"{ending.text}\nnext", self._delimiter)]) == 1:
            raise InputError(f"{self.path}, line {last}: a quote is left open. Close it.")
        # Under a vague header such as id, the paths may be in another column.
        rows = (record.cells for at, record in self._records.items() if at > line)
        self._path_at = self._header.path_column(next(filter(any, rows), []))
        paths = {at: self._header.path_in(r.cells) for at, r in self._records.items() if at != line}
        matcher = Matcher(
            self._images, paths.values(), folder=self._folder, beside=self.path.parent
        )
        self._places: dict[str, int] = {}
        for at, path in paths.items():
            if path.strip() and len(found := matcher.find(path)) == 1:
                self._places.setdefault(found[0], at)
        self.asked = [name for name in self._places if name not in labelled.labels]
        in_order = (labelled.labels[name] for name in self._places if name in labelled.labels)
        self.classes = list(dict.fromkeys([*in_order, *labelled.counts()]))
        self.labelled, self._stamp = labelled, began

    def _record(self, cells: list[str]) -> _Record:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, lineterminator=self._ending).writerow(cells)
        return _Record(text.getvalue(), cells)

    def _write(self, records: Mapping[int, _Record]) -> None:
        texts = (record.text for record in records.values())
        ended = (text if text.endswith(("\n", "\r")) else text + self._ending for text in texts)
        mode = self.path.stat().st_mode
        with atomic(self.path, mode=mode) as scratch:
            scratch.write_bytes((self._mark + "".join(ended)).encode())
        self._records, self._stamp = dict(records), stamp(self.path)


def class_name(typed: str, known: Sequence[str]) -> str:
    """The known class that was meant, or else a new one that the file will read back."""
    name = composed(" ".join(typed.split()))
    if same := [each for each in known if spelling(each) == spelling(name)]:
        return same[0]
    if not 0 < len(name) <= _LONGEST_CLASS or name in EXCEL_ERRORS or not can_name(name):
        raise InputError(
            f"A class needs a name of 1 to {_LONGEST_CLASS} characters that is not a "
            "spreadsheet's error. Type another."
        )
    if name in MISSING or one_label(name, "This name") != name:
        raise InputError(f"{name!r} would be read as no class, or as a list of them. Type another.")
    return restored([*known, name]).get(name, name)


def _records(text: str, delimiter: str) -> Iterator[tuple[int, _Record]]:
    """Each by the number of its last line."""
    lines, start = io.StringIO(text, newline="").readlines(), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, _Record("".join(lines[start : reader.line_num]), cells)
        start = reader.line_num
