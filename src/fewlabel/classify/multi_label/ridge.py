"""A ridge regression for each class, on features that are blended with those of their neighbours.

N images of which the first L are labelled, D width, C classes. Classes do not compete here, so
labels cannot be spread and sharpened as one class an image is. The features are spread instead,
once, which makes each further fit one linear solve.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewlabel.classify.folds import Fold, Groups
from fewlabel.classify.graph import Graph
from fewlabel.classify.retrieval import memberships
from fewlabel.classify.self_training import votes_by_retrieval
from fewlabel.classify.space import Space
from fewlabel.classify.spreading import unlabelled_weight
from fewlabel.data.label_syntax import SEVERAL_CLASSES
from fewlabel.losses.numerics import ridge, unit
from fewlabel.models.classifier import MultiLabelClassifier
from fewlabel.runtime.progress import track

_BLENDED = 0.7  # the neighbours' share; the rest keeps what sets an image apart from them
_LABELS_RIDGE, _IMAGES_RIDGE = 0.5, 1e-3  # the second is for each image
_SHARPNESS = 6.0  # in logits, from the images that lack a class to those that have it
_LEAST_GAP = 0.05  # between those two, so that a class that cannot be fitted is not magnified


@dataclass(frozen=True)
class _Blended:
    """One representation of the collection."""

    labelled: Tensor  # [L, D] blended
    blending: Tensor  # [D, D] the linear map that does most nearly the same to a new image


class BlendedRidge:
    """Fits classifiers on any part of the labels, which are those of the spaces' first rows."""

    def __init__(
        self, spaces: Sequence[Space], labels: Sequence[str], groups: Groups = None
    ) -> None:
        self.labels, self._spaces, self._groups = labels, spaces, groups
        self.features = torch.cat([space.rows for space in spaces], dim=1)
        self._own = [*map(SEVERAL_CLASSES.classes_in, labels)]
        self._classes = tuple(sorted({name for own in self._own for name in own}))
        self._has = memberships(self._own).float()
        self._widths = [space.rows.shape[1] for space in spaces]
        self._mean = self.features.mean(dim=0)
        self._parts: dict[int, _Blended] = {}

    def votes(self, rows: Sequence[int] | None = None) -> list[float]:
        rows = list(range(len(self.labels)) if rows is None else rows)
        groups = self._groups and [self._groups[row] for row in rows]
        own = [self._own[row] for row in rows]
        return votes_by_retrieval(self.features[rows].split(self._widths, dim=1), own, groups)

    def fit(self, rows: Sequence[int] | None = None) -> MultiLabelClassifier:
        """A classifier from the labels of `rows`, with every threshold at one half."""
        rows = list(range(len(self.labels)) if rows is None else rows)
        has = self._has[rows]
        weight = self._regress(rows, has - has.mean(dim=0))
        # A regression shrinks a rare class's scores most. This puts all classes on one scale.
        scores = unit(self.features[rows] - self._mean) @ weight
        present, absent = ((scores * y).sum(0) / y.sum(0).clamp(min=1) for y in (has, 1 - has))
        scale = _SHARPNESS / (present - absent).clamp(min=_LEAST_GAP)
        bias = -scale * (present + absent) / 2
        bias += _SHARPNESS / 2 * (has.all(dim=0).float() - (~has.any(dim=0)).float())
        return MultiLabelClassifier(
            self._classes,
            self._mean,
            (weight * scale).T.contiguous(),
            bias=bias,
            thresholds=torch.full_like(bias, 0.5),
        )

    def logits(self, splits: Sequence[Fold]) -> list[Tensor]:
        """For each fold's held images [M, C]. A class with no other label gets minus infinity."""
        found = []
        with track("Fitting") as update:
            for fold in splits:
                logits = self.fit(fold.rest).logits(self.features[fold.held])
                found.append(logits.masked_fill(~self._has[fold.rest].any(dim=0), -torch.inf))
                update(len(found), len(splits))
        return found

    def _regress(self, rows: list[int], targets: Tensor) -> Tensor:
        """The weights [D, C] for centred unit features."""
        scales = {part: vote**0.5 for part, vote in enumerate(self.votes(rows)) if vote}
        inputs = [scale * self._blended(part).labelled[rows] for part, scale in scales.items()]
        joined = torch.cat(inputs, dim=1)
        found = ridge(joined - joined.mean(dim=0), targets, _LABELS_RIDGE)
        weight = torch.zeros(len(self._mean), len(self._classes))
        pieces = found.split([self._widths[part] for part in scales])
        for (part, scale), piece in zip(scales.items(), pieces, strict=True):
            weight.split(self._widths)[part].copy_(scale * self._blended(part).blending @ piece)
        return weight

    def _blended(self, part: int) -> _Blended:
        if part not in self._parts:
            vectors = unit(self.features - self._mean).split(self._widths, dim=1)[part]
            self._parts[part] = _blend(vectors, self._spaces[part].graph(), len(self.labels))
        return self._parts[part]


def _blend(vectors: Tensor, graph: Graph, known: int) -> _Blended:
    """From `vectors` [N, D], of which the first `known` have labels."""
    (N, D), length = vectors.shape, _usual_length(vectors)
    vectors = vectors / length
    if known == N:
        return _Blended(vectors, torch.eye(D) / length)
    share = _BLENDED * unlabelled_weight(known, N)
    blended = vectors.lerp(graph.blend(vectors).nan_to_num(), share)  # one may have no neighbour
    blended /= _usual_length(blended)
    return _Blended(blended[:known].clone(), ridge(vectors, blended, _IMAGES_RIDGE * N) / length)


def _usual_length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
