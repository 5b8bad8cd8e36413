"""The images that the model has read, in the orders that the page's grids show them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fewlabel.classify.space import Space
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.extract import Features
from fewlabel.index.index import Index
from fewlabel.losses.numerics import unit
from fewlabel.models.classifier import Classifier


@dataclass(frozen=True)
class Pool:
    """An index's images, and any that were read after it was made."""

    index: Index
    names: list[str]
    features: Tensor  # [N, D]
    space: Space  # the index's first, in which images of one kind lie closest
    directions: Tensor  # [N, d] in that space, blended with their neighbours'

    @classmethod
    def of(cls, index: Index) -> "Pool":
        space = index.spaces[0]
        return cls(index, index.names, index.features, space, _directions(space))

    def extended(self, more: Features) -> "Pool":
        space = self.space.extended(more.features[:, : self.space.rows.shape[1]])
        features = torch.cat([self.features, more.features])
        return Pool(self.index, [*self.names, *more.names], features, space, _directions(space))

    @cached_property
    def rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def only(self, names: list[str]) -> Features:
        return Features(names, self.features[[self.rows[name] for name in names]])

    def by_guess(
        self, classifier: Classifier, names: list[str], refused: Mapping[str, Collection[str]]
    ) -> dict[str, list[str]]:
        """The images with each guess, the surest first. One that was `refused` gets its next."""
        chances = classifier.probabilities(self.only(names).features)
        if classifier.syntax.is_exclusive:
            for row, name in enumerate(names):
                for label in {*refused.get(name, ())}.intersection(classifier.classes):
                    chances[row, classifier.classes.index(label)] = -1
        labels, confidences = classifier.answers(chances)
        found: dict[str, list[str]] = {}
        for row in confidences.argsort(descending=True, stable=True).tolist():
            if labels[row] not in refused.get(names[row], ()):
                found.setdefault(labels[row], []).append(names[row])
        return found

    def like(self, examples: Sequence[str], others: Mapping[str, Tensor]) -> list[str]:
        """The images, the most like these first. `others` has features of some outside the pool."""
        centre, vectors = self.space.rows.mean(dim=0), []
        for name in examples:
            if name in self.rows:
                vectors.append(self.directions[self.rows[name]])
            elif name in others:
                vectors.append(unit(others[name][: len(centre)] - centre))
        return self._by(-self.directions @ torch.stack(vectors).sum(dim=0)) if vectors else []

    def least_familiar(self, labelled: Labelled) -> list[str]:
        """The images, those least like any label's first."""
        rows: dict[str, list[int]] = {}
        for name in labelled.labels.keys() & self.rows.keys():
            rows.setdefault(labelled.labels[name], []).append(self.rows[name])
        if not rows:
            return []
        means = torch.stack([self.directions[sorted(own)].mean(dim=0) for own in rows.values()])
        return self._by((self.directions @ unit(means).T).amax(dim=1))

    def _by(self, scores: Tensor) -> list[str]:
        return [self.names[row] for row in scores.argsort(stable=True).tolist()]


def _directions(space: Space) -> Tensor:
    """Blending damps what is peculiar to one image, so that likeness follows the kinds."""
    vectors = unit(space.rows - space.rows.mean(dim=0))
    return unit(vectors + space.graph().blend(vectors))
