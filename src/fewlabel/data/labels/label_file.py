"""A user's CSV file of labels, changed in steps that can be taken back."""

import csv
import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fewlabel.data.columns import PREVIOUS_LABEL, WAYS_CHOSEN, Columns, plain
from fewlabel.data.images.origins import Images, Window, stamp
from fewlabel.data.label_syntax import ONE_CLASS, LabelSyntax
from fewlabel.data.labels.header import Header, cell_at
from fewlabel.data.labels.labelled import Labelled, match_rows
from fewlabel.data.labels.matching import Matcher
from fewlabel.data.labels.sheets import EXCEL_ERRORS, NoHeader, read_rows, text_layout
from fewlabel.data.labels.tables import protect, unprotect, write_table
from fewlabel.data.labels.values import is_blank, means_yes, restored, spelling, visible
from fewlabel.errors import InputError
from fewlabel.runtime.files import atomic

_BYTE_ORDER_MARK = "\ufeff"
_LONGEST_CLASS = 200
_CHECKED = "checked"  # the column that marks a label which the user has looked at again

Cells = Mapping[str, str]  # of one row, by column; "label" stands for the file's own name for it


@dataclass(frozen=True)
class Record:
    text: str
    cells: list[str]


class CsvText:
    """A CSV file as its rows' own text, so that the rows that are not changed keep their bytes."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self._path, self._delimiter = path, delimiter
        text = path.read_bytes().decode()
        self._mark = _BYTE_ORDER_MARK if text.startswith(_BYTE_ORDER_MARK) else ""
        self._ending = "\r\n" if "\r\n" in text else "\n"
        self.records = dict(self._parse(text.removeprefix(self._mark)))  # by their last line
        line, last = next(reversed(self.records.items()))
        if len([*self._parse(f"{last.text}\nnext")]) == 1:
            raise InputError(f"{path}, line {line}: a quote is left open. Close it.")

    def record(self, cells: list[str]) -> Record:
        """A new row, in the file's own style."""
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, lineterminator=self._ending).writerow(cells)
        return Record(text.getvalue(), cells)

    def write(self, records: Mapping[int, Record]) -> None:
        texts = (record.text for record in records.values())
        ended = (text if text.endswith(("\n", "\r")) else text + self._ending for text in texts)
        # A symbolic link stays one, and the file that it leads to is changed.
        with atomic(self._path.resolve(), mode=self._path.stat().st_mode) as scratch:
            scratch.write_bytes((self._mark + "".join(ended)).encode())
        self.records = dict(records)

    def _parse(self, text: str) -> Iterator[tuple[int, Record]]:
        lines, start = io.StringIO(text, newline="").readlines(), 0
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        for cells in reader:
            yield reader.line_num, Record("".join(lines[start : reader.line_num]), cells)
            start = reader.line_num


@dataclass(frozen=True)
class Edit:
    """What was done to one image's row."""

    before: Cells
    after: Cells
    original: Record | None  # None if the row was added


Change = dict[str, Edit]  # by image


def can_name(name: str) -> bool:
    """Whether a row could hold this image's name, and be read back."""
    return not ({"\n", "\r"} & set(name) or any("\ud800" <= c <= "\udfff" for c in name))


class LabelFile:
    """Each change is on disk when its call returns. One that another program made is taken in."""

    labelled: Labelled  # the user's; replaced, never changed, so that another thread may read it
    predicted: dict[str, str]  # in a file that `predict` wrote, the answers that are the model's
    asked: list[str]  # the images whose row has a blank label, in the file's order
    is_predictions: bool
    _text: CsvText
    _header: Header
    _at: dict[str, int]  # the places of the columns that may be written
    _places: dict[str, list[int]]  # each image's lines, a labelled one first

    def __init__(self, path: Path, images: Images, folder: Path, columns: Columns) -> None:
        self.path, self._images, self._folder, self._columns = path, images, folder, columns
        self.syntax, self._given = columns.syntax, set[str]()
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            names = (columns.path or "path", columns.label or "label")
            write_table(path.resolve(), names, [], delimiter=delimiter)
        self._read()

    @property
    def added(self) -> int:
        return len(self._given & self.labelled.labels.keys())

    @property
    def classes(self) -> list[str]:
        labels = {*self.labelled.labels.values(), *self.predicted.values()}
        return sorted({name for label in labels for name in self.syntax.classes_in(label)})

    def cell(self, name: str, column: str) -> str:
        """The text in an image's row, which is blank if it has no such row or column."""
        if name not in self._places or column not in self._at:
            return ""
        return cell_at(self._text.records[self._places[name][0]].cells, self._at[column])

    def how_chosen(self, name: str) -> str:
        """One of `WAYS_CHOSEN` or a blank, for a row with or without a label."""
        how = plain(self.cell(name, "chosen"))
        return how if how in WAYS_CHOSEN else ""

    def is_checked(self, name: str) -> bool:
        return means_yes(self.cell(name, _CHECKED))

    def refresh(self) -> None:
        if stamp(self.path) != self._stamp:
            self._read()

    def assign(
        self, names: Sequence[str], label: str, *, group: str = "", chosen: str = ""
    ) -> Change:
        """Label images that have no label. A row keeps its own `group`, and how it was `chosen`."""
        self.refresh()
        old = self.labelled
        if taken := [name for name in names if old.labels.get(name, label) != label]:
            raise InputError(f"{taken[0]!r} is already labelled {old.labels[taken[0]]!r}.")
        rows = {
            name: self._answer(label)
            | {"group": group if is_blank(own := self.cell(name, "group")) else own.strip()}
            | {"chosen": self.cell(name, "chosen").strip() or chosen}
            for name in names
            if name not in old.labels
        }
        change = self._write(rows)
        # Reading a large file again would keep the next answer waiting.
        header = replace(self._header, others=self._header.others | self._at)
        lines = {name: self._text.records[self._places[name][0]] for name in rows}
        self.labelled = Labelled(
            old.images | {name: self._images[name] for name in rows},
            old.labels | dict.fromkeys(rows, label),
            old.groups | {n: own for n in rows if (own := header.group_in(lines[n].cells))},
            old.chosen | {name: how for name in rows if (how := self.how_chosen(name))},
            syntax=self.syntax,
        )
        self.predicted = {name: own for name, own in self.predicted.items() if name not in change}
        self.asked = [name for name in self.asked if name not in change]
        return change

    def relabel(
        self, names: Sequence[str], label: str, *, keep: Collection[str] = (), checked: bool = False
    ) -> Change:
        """Replace these images' labels. A blank one clears them, and leaves their rows.

        An image that has any of the classes `keep` has them afterwards too.
        """
        self.refresh()
        rows, classes_in = {}, self.syntax.classes_in
        for name in names:
            old = self.labelled.labels.get(name, "")
            kept = [each for each in classes_in(old) if each in keep]
            new = self.syntax.label_of([*classes_in(label), *kept]) if kept else label
            if new != old or checked != self.is_checked(name):
                rows[name] = self._answer(new) | {_CHECKED: "yes" if checked else ""}
        return self.rewrite(rows)

    def replace_class(self, old: str, new: str, *, note_old: bool) -> Change:
        """With `note_old`, another column keeps what the label no longer tells.

        A blank `new` removes the class, and an image that had no other is left without a label.
        """
        self.refresh()
        rows = {}
        for name, label in (self.labelled.labels | self.predicted).items():
            if old in (classes := self.syntax.classes_in(label)):
                renamed = [*filter(None, (new if each == old else each for each in classes))]
                rows[name] = {"label": protect(self.syntax.label_of(renamed)) if renamed else ""}
                if note_old:
                    earlier = unprotect(self.cell(name, PREVIOUS_LABEL))
                    rows[name][PREVIOUS_LABEL] = protect(f"{earlier} > {old}" if earlier else old)
        return self.rewrite(rows)

    def rewrite(self, rows: Mapping[str, Cells]) -> Change:
        self.refresh()
        for name in (name for name in rows if rows[name].get("label") == ""):
            if name not in self._places and isinstance(self._images[name], Window):
                raise InputError(
                    f"{name!r} has the label of its whole scene, and cannot be left without one. "
                    f"Give it another class, or remove the scene's row from {self.path.name}."
                )
        change = self._write(rows)
        self._read()
        return change

    def revert(self, change: Change) -> Change:
        """Take a change back, but for what was edited since. Reverting the result redoes it."""
        self.refresh()
        rows = {
            name: {c: old for c, old in edit.before.items() if self.cell(name, c) == edit.after[c]}
            for name, edit in change.items()
            if self.cell(name, "label") == edit.after["label"]
        }
        reverted = self._write(rows, {name: change[name].original for name in rows})
        self._read()
        return reverted

    def _answer(self, label: str) -> dict[str, str]:
        """Among predictions, a label with no confidence is the user's."""
        return {"label": protect(label)} | ({"confidence": ""} if self.is_predictions else {})

    def _write(
        self, rows: Mapping[str, Cells], originals: Mapping[str, Record | None] | None = None
    ) -> Change:
        """Set these cells. A row that is as in `originals` again gets those bytes, or goes."""
        if not rows:
            return {}
        text, at, places, change = self._text, dict(self._at), dict(self._places), {}
        records = dict(text.records)
        header, end = records[self._header_line].cells, max(records)
        for column in dict.fromkeys(c for row in rows.values() for c in row if row[c]):
            if column not in at:
                at[column], header = len(header), [*header, column]
                records[self._header_line] = text.record(header)

        def padded(cells: Sequence[str]) -> list[str]:
            return [cell_at(cells, number) for number in range(len(header))]

        for name, row in rows.items():
            if name not in places:
                end += 1
                places[name] = [end]
            line, *repeats = places[name]
            bare = padded([])
            bare[self._path_at] = protect(name)
            if self._header.folder is not None:
                folder, _, file = name.rpartition("/")
                bare[self._header.folder], bare[self._path_at] = protect(folder), protect(file)
            before = {c: self.cell(name, c) for c in row}
            if repeats and "label" in row and name in self.labelled.labels:
                before["label"] = protect(self.labelled.labels[name])  # each row may have a part
            change[name] = Edit(before, row, records.get(line))
            cells = padded(records[line].cells if line in records else bare)
            for column in row.keys() & at.keys():
                cells[at[column]] = row[column]
            records[line] = text.record(cells)
            if originals and (original := originals[name]) and padded(original.cells) == cells:
                records[line] = original
            elif originals and not originals[name] and cells == bare:
                del records[line]
            for repeat in repeats:  # rows that disagreed would make the file unreadable
                cells = padded(records[repeat].cells)
                if cells[at["label"]].strip():
                    cells[at["label"]] = row["label"]
                    records[repeat] = text.record(cells)
        text.write(records)
        self._at, self._places, self._stamp = at, places, stamp(self.path)
        self._given |= rows.keys() - self.labelled.labels.keys()
        return change

    def _read(self) -> None:
        began = stamp(self.path)
        every = read_rows(self.path, self._columns)
        own, predicted = (
            match_rows(part, self._images, self._folder, self.path, self.syntax)
            for part in ([row for row in every if row.is_predicted is by] for by in (False, True))
        )
        try:
            delimiter, line, header = text_layout(self.path, self._columns)
        except NoHeader as error:
            raise InputError(
                f"{self.path} has a column for each class, and answers are written to one column. "
                "Give a new file, or one with the columns path,label."
            ) from error
        self._text, self._header, self._header_line = CsvText(self.path, delimiter), header, line
        rows = {number: record.cells for number, record in self._text.records.items()}
        del rows[line]
        # Under a vague header such as id, the paths may be in another column.
        self._path_at = header.path_column(
            next((r for n, r in rows.items() if n > line and any(r)), [])
        )
        self._at = {"label": header.label}
        for column in ("group", "chosen", _CHECKED, PREVIOUS_LABEL):
            if plain(column) in header.others:
                self._at[column] = header.others[plain(column)]
        if header.confidence is not None:
            self._at["confidence"] = header.confidence
        paths = {number: header.path_in(cells) for number, cells in rows.items()}
        matcher = Matcher(
            self._images, paths.values(), folder=self._folder, beside=self.path.parent
        )
        self._places = {}
        for number, path in paths.items():
            if path.strip() and len(found := matcher.find(path)) == 1:
                self._places.setdefault(found[0], []).append(number)
        for lines in self._places.values():
            lines.sort(key=lambda number: not cell_at(rows[number], header.label).strip())
        self.labelled, self.is_predictions = own, header.is_from_predict or bool(predicted)
        self.predicted = {n: label for n, label in predicted.labels.items() if n not in own.labels}
        self.asked = [n for n in self._places if n not in own.labels and n not in self.predicted]
        self._stamp = began


def class_name(typed: str, known: Sequence[str], syntax: LabelSyntax = ONE_CLASS) -> str:
    """The known class that was meant, or else a new one that the file will read back."""
    name = " ".join(visible(typed).split())
    if same := [each for each in known if spelling(each) == spelling(name)]:
        return same[0]
    if not 0 < len(name) <= _LONGEST_CLASS or name in EXCEL_ERRORS or not can_name(name):
        raise InputError(
            f"A class needs a name of 1 to {_LONGEST_CLASS} characters that is not a "
            "spreadsheet's error. Type another."
        )
    read = syntax.classes_in(syntax.label_of(syntax.names_in(name, "This name")))
    meant = restored([*known, name]).get(name, name)
    is_joined = len(syntax.joined([*known, name])) > len(syntax.joined(known))
    # NA and -1 could turn into no label once other classes are added.
    if not meant or name in ("NA", "-1") or read != (name,) or is_joined:
        raise InputError(f"{name!r} would be read as no class, or as a list of them. Type another.")
    return meant
