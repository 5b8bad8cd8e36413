"""A choice between two encoders, which each fold makes again without its held-out labels."""

from collections.abc import Sequence

from torch import Tensor

from fewlabel.classify.final import Learner
from fewlabel.classify.folds import Fold, Groups
from fewlabel.classify.retrieval import is_clearly_better
from fewlabel.data.labels.syntax import ONE_CLASS, LabelSyntax


class Choice:
    """The learner `kept`, which is `start` or `learnt`."""

    def __init__(
        self,
        kept: Learner,
        start: Learner,
        learnt: Learner,
        groups: Groups,
        syntax: LabelSyntax = ONE_CLASS,
    ) -> None:
        self.labels, self.features, self.fit = kept.labels, kept.features, kept.fit
        self._start, self._learnt, self._groups = start, learnt, groups
        self._classes = [*map(syntax.classes_in, self.labels)]

    def logits(self, splits: Sequence[Fold]) -> list[Tensor]:
        winners = [self._winner(fold.rest) for fold in splits]
        found = {  # a learner is quicker with all its folds at once
            learner: iter(
                learner.logits([f for f, w in zip(splits, winners, strict=True) if w is learner])
            )
            for learner in set(winners)
        }
        return [next(found[winner]) for winner in winners]

    def _winner(self, rows: list[int]) -> Learner:
        labels = [self._classes[row] for row in rows]
        groups = self._groups and [self._groups[row] for row in rows]
        after, before = self._learnt.features[rows], self._start.features[rows]
        return self._learnt if is_clearly_better(after, before, labels, groups) else self._start
