"""What the labels so far say of the model that `fit` would make from them."""

from collections import Counter
from dataclasses import dataclass, field, replace

from torch import Tensor

from fewlabel.classify.final import FittedClassifier
from fewlabel.data.labels.labelled import Labelled
from fewlabel.index.index import Index
from fewlabel.models.classifier import Classifier
from fewlabel.pipeline.copies import with_copies_related
from fewlabel.pipeline.label_step import fit_labels
from fewlabel.results import Advice, Doubt
from fewlabel.tasks import Task

_LEAST_ANSWERS, _LEAST_SINGLE_ANSWERS = 30, 20
_LEAST_FOR_A_CLASS = 3
_MOST_IN_SPARSE_CLASSES = 0.1  # of the answers


@dataclass(frozen=True)
class Assessment:
    classifier: Classifier | None = None
    judged: FittedClassifier | None = None  # None while cross-validation would mislead
    doubts: list[Doubt] = field(default_factory=list)

    def advice(self, task: Task, *, doubts: int) -> Advice:
        """As `fit` would advise, with so many of the doubtful labels left to check."""
        assert self.judged
        return task.advise(replace(self.judged, doubts=self.judged.doubts[:doubts]))


def assess(
    index: Index, labelled: Labelled, *, seed: int, thumbnails: dict[str, Tensor] | None = None
) -> Assessment:
    """By the label step of `fit`. Every image of `labelled` must be readable."""
    if not labelled.is_varied:
        return Assessment()
    related = with_copies_related(labelled.interleaved(), index.model.bands, thumbnails)
    related = replace(related, checked=frozenset())  # the page heeds those as they change
    fitted = fit_labels(index, related, weights=None, seed=seed, curve=False)
    if why_no_estimate(labelled) or not fitted.judged.estimate:
        return Assessment(fitted.judged.classifier)
    return Assessment(fitted.judged.classifier, fitted.judged, fitted.doubts)


def why_no_estimate(labelled: Labelled) -> str:
    """What these labels lack, or a blank.

    Cross-validation sees only classes that have several labels. While many answers are the first
    of their class, others are still to be found, and it would report the easy ones alone.
    """
    if not labelled.is_varied:
        return "An estimate needs labels of two classes."
    groups = labelled.related(labelled.labels) or labelled.labels
    given = {*zip(labelled.labels.values(), groups, strict=True)}
    single = [name for name in labelled.labels if not labelled.was_confirmed_together(name)]
    if len(given) < _LEAST_ANSWERS:
        grouped = " Related images are one answer." if len(given) < len(labelled) else ""
        return f"An estimate would mislead before {_LEAST_ANSWERS} answers.{grouped}"
    if len(single) < _LEAST_SINGLE_ANSWERS:
        return f"An estimate would mislead before {_LEAST_SINGLE_ANSWERS} answers outside grids."
    answers = Counter(name for label, _ in given for name in labelled.syntax.classes_in(label))
    sparse = [count for count in answers.values() if count < _LEAST_FOR_A_CLASS]
    if sum(sparse) > _MOST_IN_SPARSE_CLASSES * answers.total():
        return (
            f"An estimate would mislead while {len(sparse)} of the {len(answers)} classes have "
            f"under {_LEAST_FOR_A_CLASS} answers."
        )
    return ""
