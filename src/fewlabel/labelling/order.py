"""Which image comes next."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain

from fewlabel.data.labels.label_file import LabelFile

_MOST_CHOSEN = 500  # a plain list of every image, with more blank rows than this, is no choice


class Order:
    def __init__(self, names: Sequence[str], file: LabelFile, unreadable: Container[str]) -> None:
        self._names, self._known = names, set(names)
        self._file, self._unreadable = file, unreadable
        self._returned: list[str] = []
        self.skipped: dict[str, None] = {}  # in the order that they were

    def is_free(self, name: str) -> bool:
        taken = (self._file.labelled.labels, self.skipped, self._unreadable)
        return name in self._known and not any(name in each for each in taken)

    def skip(self, names: Iterable[str]) -> None:
        self.skipped |= dict.fromkeys(names)

    def bring_back(self, names: Sequence[str]) -> None:
        """Offer these before any other, though they were skipped."""
        for name in names:
            self.skipped.pop(name, None)
        self._returned = [*names, *filter(self.is_free, self._returned)]

    def upcoming(self, suggested: Sequence[str], count: int) -> list[str]:
        found: dict[str, None] = {}
        for name in filter(self.is_free, self._candidates(suggested)):
            found[name] = None
            if len(found) == count:
                break
        return list(found)

    @property
    def asked(self) -> list[str]:
        """The file's blank rows, unless it only lists the collection."""
        file = self._file
        lists_all = len(file.asked) + len(file.labelled) >= len(self._names)
        if lists_all and len(file.asked) > _MOST_CHOSEN:
            return file.asked if file.is_predictions or file.how_chosen(file.asked[0]) else []
        return file.asked

    def _candidates(self, suggested: Sequence[str]) -> Iterator[str]:
        return chain(self._returned, self.asked, suggested, self._names)
