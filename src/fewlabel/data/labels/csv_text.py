"""A CSV file as its rows' own text, so that the rows that are not changed keep their very bytes."""

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fewlabel.errors import InputError
from fewlabel.runtime.files import atomic

_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class Record:
    text: str
    cells: list[str]


class CsvText:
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
        with atomic(self._path, mode=self._path.stat().st_mode) as scratch:
            scratch.write_bytes((self._mark + "".join(ended)).encode())
        self.records = dict(records)

    def _parse(self, text: str) -> Iterator[tuple[int, Record]]:
        lines, start = io.StringIO(text, newline="").readlines(), 0
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        for cells in reader:
            yield reader.line_num, Record("".join(lines[start : reader.line_num]), cells)
            start = reader.line_num
