"""What has been done in this sitting, to undo and redo."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import takewhile

from fewlabel.data.labels.label_file import Change


@dataclass(frozen=True)
class Step:
    text: str  # for the page to show
    change: Change = field(default_factory=dict)
    images: tuple[str, ...] = ()  # that the user chose; none for a change to a whole class
    is_skip: bool = False
    offered: tuple[str, ...] | None = None  # the classes without labels, if it changes them
    refused: dict[str, str] = field(default_factory=dict)  # a label that each image does not have
    is_grid: bool = False
    is_single: bool = False  # an answer for one image that had no label
    is_blind: bool = False


class History:
    def __init__(self) -> None:
        self.done: list[Step] = []
        self.undone: list[Step] = []  # each as the step that took it back
        self._forgotten: set[str] = set()

    def add(self, step: Step) -> None:
        self.done.append(step)
        self.undone.clear()
        self._forgotten -= step.change.keys()

    def latest(self) -> list[str]:
        """The images that were answered, the last first."""
        steps = (step for step in reversed(self.done) if not step.is_skip)
        return list(dict.fromkeys(name for step in steps for name in step.images))

    def refused(self) -> dict[str, set[str]]:
        """The labels that the user has said each image does not have."""
        labels: dict[str, set[str]] = {}
        for step in self.done:
            for name, label in step.refused.items():
                labels.setdefault(name, set()).add(label)
        return labels

    def since_blind(self) -> list[Step]:
        """The answers since an image was last asked about blind."""
        latest = takewhile(lambda step: not step.is_blind, reversed(self.done))
        return [step for step in latest if step.is_grid or step.is_single]

    def lost(self, labelled: Container[str]) -> dict[str, dict[str, str]]:
        """The cells of answers that the file no longer has, as when a spreadsheet saves over it."""
        rows: dict[str, dict[str, str]] = {}
        for step in self.done:
            for name, edit in step.change.items():
                if step.images or name in rows:
                    rows.setdefault(name, {}).update(edit.after)
        return {
            name: cells
            for name, cells in rows.items()
            if cells["label"] and name not in labelled and name not in self._forgotten
        }

    def forget_lost(self, labelled: Container[str]) -> None:
        self._forgotten |= self.lost(labelled).keys()
