"""The second step: from an index and any labels to a classifier. It reads no clock."""

from dataclasses import dataclass, replace

import torch

from fewlabel.classify.alarm import with_alarm
from fewlabel.classify.final import FittedClassifier
from fewlabel.classify.space import Space
from fewlabel.data.labels.labelled import Labelled, require_two_classes
from fewlabel.index.index import Index
from fewlabel.options.values import ClassWeights
from fewlabel.results import Doubt
from fewlabel.runtime.process_group import on_first
from fewlabel.tasks import task_for


@dataclass(frozen=True)
class Fitted:
    labelled: Labelled  # the readable images, in the order of the judged classifier's rows
    judged: FittedClassifier
    votes: list[float]  # that the labels give each space

    @property
    def doubts(self) -> list[Doubt]:
        """The labels that the others contradict, the most doubtful first."""
        names, labels = list(self.labelled.images), self.labelled.labels
        return [
            Doubt(names[row], labels[names[row]], likely, confidence)
            for row, likely, confidence in self.judged.doubts
        ]


def fit_labels(
    index: Index, labelled: Labelled, *, weights: ClassWeights, seed: int, curve: bool = True
) -> Fitted:
    """The calibrated classifier and its estimates, for `fit` and the labelling page alike."""
    found = index.read(labelled.images)
    readable = labelled.only(found.names)
    require_two_classes(readable, "--labels")
    spaces = index.spaces_starting_with(found)
    fitted = fit_spaces(spaces, readable, weights=weights, seed=seed, curve=curve)
    # The labelled images may be a biased part of the collection, so all rows set the detector.
    rows = torch.cat([space.rows for space in spaces], dim=1)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    # Distances tell a new class best in the first two spaces, and a new fault in the patterns.
    columns, encoder = torch.arange(rows.shape[1]), index.model.encoder
    measured = (columns < sum(encoder.voting_widths[:2])) | (
        columns.flip(0) < encoder.pattern_count
    )
    classifier = on_first(with_alarm)(
        fitted.judged.classifier, rows[order], measured=measured, ignored=encoder.adapted_columns
    )
    return replace(fitted, judged=replace(fitted.judged, classifier=classifier))


@on_first
def fit_spaces(
    spaces: list[Space], labelled: Labelled, *, weights: ClassWeights, seed: int, curve: bool = True
) -> Fitted:
    """The spaces' first rows are the labelled images. Each fold fits as the final model does."""
    names, task = labelled.images, task_for(labelled.syntax)
    groups, chosen = labelled.related(names), labelled.how_chosen(names)
    learner = task.learner(spaces, labelled.of(names), weights=weights, groups=groups)
    judged = task.fit_and_estimate(learner, groups, chosen, seed=seed, curve=curve)
    is_checked = [name in labelled.checked for name in names]
    doubts = [doubt for doubt in judged.doubts if not is_checked[doubt[0]]]
    return Fitted(labelled, replace(judged, doubts=doubts), learner.votes())
