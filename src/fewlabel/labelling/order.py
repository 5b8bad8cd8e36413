"""Which image comes next."""

import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence
from heapq import nsmallest
from itertools import chain, islice

from fewlabel.data.columns import RANDOM
from fewlabel.data.labels.label_file import LabelFile

_MOST_CHOSEN = 500  # a plain list of every image, with more blank rows than this, is no choice
_LARGEST_SAMPLE, _SAMPLE_SHARE = 100, 0.2
_MOST_TAKEN = 0.1  # of the sample, that may have been labelled in another way


class Sample:
    """A random part of the collection that is asked about blind, and in order.

    It is set aside from the start. Drawn later, it would hold only what the grids had left over.
    """

    def __init__(self, names: Sequence[str], file: LabelFile, seed: int) -> None:
        def rank(name: str) -> bytes:  # so that it stays much the same when images are added
            return hashlib.sha256(f"{seed} {name}".encode()).digest()

        size = min(_LARGEST_SAMPLE, int(_SAMPLE_SHARE * len(names)))
        self._names, self._file = nsmallest(size, names, key=rank), file

    def waiting(self) -> list[str]:
        """Its images without a label, or none once they could not stand for the collection."""
        labelled = self._file.labelled
        taken = [
            n for n in self._names if n in labelled.labels and labelled.chosen.get(n) != RANDOM
        ]
        is_picked_over = any(map(labelled.was_confirmed_together, taken))
        if is_picked_over or len(taken) > _MOST_TAKEN * len(self._names):
            return []
        return [name for name in self._names if name not in labelled.labels]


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

    def upcoming(self, suggested: Sequence[str], count: int, *, but: Container[str]) -> list[str]:
        """The next images. Those of `but` come only if the user or the file asks for them."""
        others = (name for name in chain(suggested, self._names) if name not in but)
        free = filter(self.is_free, chain(self._returned, self.asked, others))
        return [*islice(_without_repeats(free), count)]

    def is_wanted(self, name: str) -> bool:
        """Whether the user or the file has asked for this image, so that no other may go first."""
        return name in self._returned or name in self.asked

    @property
    def asked(self) -> list[str]:
        """The file's blank rows, unless it only lists the collection."""
        file = self._file
        lists_all = len(file.asked) + len(file.labelled) >= len(self._names)
        if lists_all and len(file.asked) > _MOST_CHOSEN:
            return file.asked if file.is_predictions or file.how_chosen(file.asked[0]) else []
        return file.asked


def _without_repeats(names: Iterable[str]) -> Iterator[str]:
    seen = set()
    for name in names:
        if name not in seen:
            seen.add(name)
            yield name
