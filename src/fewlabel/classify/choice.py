"""A choice between two encoders, which each fold makes again without its held-out labels."""

from collections.abc import Sequence

from torch import Tensor

from fewlabel.classify.estimate import is_clearly_better
from fewlabel.classify.final import Learner
from fewlabel.classify.folds import Fold, Groups


class Choice:
    """The learner `kept`, which is `start` or `learnt`."""

    def __init__(self, kept: Learner, start: Learner, learnt: Learner, groups: Groups) -> None:
        self.labels, self.features, self.fit = kept.labels, kept.features, kept.fit
        self._start, self._learnt, self._groups = start, learnt, groups

    def logits(self, splits: Sequence[Fold]) -> list[Tensor]:
        return [self._winner(fold.rest).logits([fold])[0] for fold in splits]

    def _winner(self, rows: list[int]) -> Learner:
        labels = [self.labels[row] for row in rows]
        groups = self._groups and [self._groups[row] for row in rows]
        after, before = self._learnt.features[rows], self._start.features[rows]
        return self._learnt if is_clearly_better(after, before, labels, groups) else self._start
