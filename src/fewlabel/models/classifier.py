"""The saved classifier, with its alarm and the held-out answers that say how far to trust it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from fewlabel.losses.numerics import unit

PREFIX = "classifier."  # of its tensors in a model's file


@dataclass(frozen=True)
class Alarm:
    """Tells an image that is like none of those that were learnt from."""

    centre: Tensor  # [D]
    whitening: Tensor  # [D, D]

    def rings(self, features: Tensor, logits: Tensor) -> Tensor:
        return ((features - self.centre) @ self.whitening).norm(dim=1) > 1


@dataclass(frozen=True)
class Answers:
    """What was predicted for labelled images without their labels. An image may have several."""

    confidence: Tensor  # [M]
    predicted: Tensor  # [M] class numbers
    truth: Tensor  # [M]
    weight: Tensor  # [M] the share of the collection that each stands for
    row: Tensor  # [M] which labelled image
    group: Tensor  # [M] related images share a number


@dataclass(frozen=True)
class Classifier:
    """A linear classifier on centred, unit-length features."""

    classes: tuple[str, ...]
    mean: Tensor  # [D]
    weight: Tensor  # [classes, D]
    alarm: Alarm | None = None
    held_out: Answers | None = None  # since format 4

    def logits(self, features: Tensor) -> Tensor:
        return unit(features - self.mean) @ self.weight.T

    def probabilities(self, features: Tensor) -> Tensor:
        return self.logits(features).softmax(dim=1)

    def predict(self, features: Tensor) -> list[str]:
        return [self.classes[index] for index in self.probabilities(features).argmax(1).tolist()]

    def unfamiliar(self, features: Tensor) -> Tensor:
        """For each image, whether the alarm rings. With no alarm it never does."""
        if self.alarm is None:
            return torch.zeros(len(features), dtype=torch.bool)
        return self.alarm.rings(features, self.logits(features))

    def tensors(self) -> dict[str, Tensor]:
        """All that is saved of it, by name."""
        parts = ((PREFIX, self), (PREFIX, self.alarm), (f"{PREFIX}held_out.", self.held_out))
        return {
            prefix + name: value
            for prefix, part in parts
            for name, value in (vars(part) if part else {}).items()
            if isinstance(value, Tensor)
        }


def load_classifier(classes: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Classifier | None:
    """The classifier among a model's `tensors`, or None if it is damaged."""

    def part(kind: Any, prefix: str) -> Any:
        names = [each.name for each in fields(kind) if prefix + each.name in tensors]
        # Copies, since Windows cannot replace or remove a file that is still mapped.
        return kind(**{name: tensors[prefix + name].clone() for name in names}) if names else None

    try:
        mean, weight = (tensors[PREFIX + name].clone() for name in ("mean", "weight"))
        alarm, held_out = part(Alarm, PREFIX), part(Answers, f"{PREFIX}held_out.")
    except (KeyError, TypeError):  # a tensor is missing
        return None
    if weight.shape != (len(classes), len(mean)):
        return None
    return Classifier(classes, mean, weight, alarm, held_out)
