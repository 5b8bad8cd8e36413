"""The saved classifier, with its alarm and the held-out answers that say how far to trust it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor

from fewlabel.data.label_syntax import (
    ANOMALOUS,
    NORMAL_OR_NOT,
    ONE_CLASS,
    SEVERAL_CLASSES,
    LabelSyntax,
)
from fewlabel.losses.numerics import unit
from fewlabel.results import wilson

PREFIX = "classifier."  # of its tensors in a model's file
FALSE_ALARMS = 0.05
_NEIGHBOURS = 3
_BLOCK = 4096
_GOOD_PART = 0.3
_STEEPNESS = 2.0
_FAINT = 0.01  # so that a dark heat map still has a peak


@dataclass(frozen=True)
class Alarm:
    """Tells an image that is like none of those that were learnt from."""

    centre: Tensor  # [D]
    whitening: Tensor  # [D, D], or fewer columns
    classes: Tensor  # [classes, D] whitened means of the images given each class
    usual: Tensor  # [S] of each signal
    spread: Tensor  # [S]
    edge: Tensor  # the strangeness above which it rings
    known: Tensor | None = None  # [R, D] single images' centred unit features; `fit` keeps none
    within: Tensor | None = None  # [D, W] whitens what varies within a class
    within_classes: Tensor | None = None  # [classes, W] their means, so whitened

    def signals(self, features: Tensor) -> Tensor:
        """[B, S]: the distance from the nearest class and from any `known` images, and a misfit."""
        centred = features - self.centre
        whitened = centred @ self.whitening
        # A ridge regression on the classes, scaled so that each one's own images score about one.
        scores = (1 + whitened @ self.classes.T) / (1 + self.classes.square().sum(dim=1))
        signals = [whitened.norm(dim=1), -scores.amax(dim=1)]
        if self.within is not None and self.within_classes is not None:  # or else from the centre
            signals[0] = to_nearest(centred @ self.within, self.within_classes)
        if self.known is not None:
            nearest = (unit(centred) @ self.known.T).topk(_NEIGHBOURS).values
            signals.insert(1, -nearest.mean(dim=1))
        return torch.stack(signals, dim=1)

    def strangeness(self, signals: Tensor) -> Tensor:
        """A soft maximum, so that any one signal can ring the alarm."""
        return ((signals - self.usual) / self.spread).logsumexp(dim=1)

    def excess(self, features: Tensor) -> Tensor:
        """[B]: over zero where it rings."""
        return self.strangeness(self.signals(features)) - self.edge

    def has_drifted(self, unfamiliar: Tensor) -> bool:
        """Whether it rang for clearly more of a batch [N] than it does by chance."""
        if len(unfamiliar) < 2:  # Wilson's interval would take one false alarm for a drift
            return False
        return wilson(float(unfamiliar.double().mean()), len(unfamiliar)).low > 2 * FALSE_ALARMS


def to_nearest(rows: Tensor, centres: Tensor) -> Tensor:
    """The distance [B] from each of `rows` [B, D] to the nearest of `centres`."""
    squares = (centres.square().sum(dim=1) - 2 * rows @ centres.T).amin(dim=1)
    return (squares + rows.square().sum(dim=1)).clamp(min=0).sqrt()


@dataclass(frozen=True)
class NoveltyAlarm(Alarm):
    """For labels of one class. Any features after those of its `centre` are signals themselves."""

    def signals(self, features: Tensor) -> Tensor:
        width = self.centre.shape[0]
        distances = ((features[:, :width] - self.centre) @ self.whitening).norm(dim=1, keepdim=True)
        return on_log_scale(torch.cat([distances, features[:, width:]], dim=1))

    def has_drifted(self, unfamiliar: Tensor) -> bool:
        """Never, since many of a batch may be anomalous."""
        return False


def on_log_scale(distances: Tensor) -> Tensor:
    """On which those of normal images are nearly Gaussian."""
    return distances.clamp(min=1e-6).log()


@dataclass(frozen=True)
class Answers:
    """What was predicted for labelled images without their labels. An image may have several."""

    confidence: Tensor  # [M]
    predicted: Tensor  # [M] class numbers
    truth: Tensor  # [M]
    weight: Tensor  # [M] the share of the collection that each stands for
    row: Tensor  # [M] which labelled image
    group: Tensor  # [M] related images share a number
    probabilities: Tensor | None = None  # [M, classes]
    present: Tensor | None = None  # [M, classes] the truth, where an image can have several


@dataclass(frozen=True)
class MissBound:
    """A class that is answered from a lower probability, so that less of it is missed."""

    number: int
    threshold: float
    false_alarms: float  # the share of the other labelled images that then got it


@dataclass(frozen=True)
class Classifier:
    """A linear classifier on centred, unit-length features, that gives an image one class."""

    syntax: ClassVar[LabelSyntax] = ONE_CLASS

    classes: tuple[str, ...]
    mean: Tensor  # [D]
    weight: Tensor  # [classes, D]
    alarm: Alarm | None = None
    held_out: Answers | None = None
    label_digests: Tensor | None = None  # [L] a hash of each labelled image's pixels
    miss_bound: MissBound | None = None  # set by a command, and not saved

    def logits(self, features: Tensor) -> Tensor:
        return unit(features - self.mean) @ self.weight.T

    def probabilities(self, features: Tensor) -> Tensor:
        return self.logits(features).softmax(dim=1)

    def answers(self, probabilities: Tensor) -> tuple[list[str], Tensor]:
        """Each image's label, and the chance [B] that it is right."""
        numbers = self.chosen(probabilities)
        confidences = probabilities.gather(1, numbers[:, None])[:, 0]
        return [self.classes[number] for number in numbers.tolist()], confidences

    def chosen(self, probabilities: Tensor) -> Tensor:
        """The number [B] of the one class, or of the likeliest of several."""
        numbers, bound = probabilities.argmax(dim=1), self.miss_bound
        if bound is None:
            return numbers
        return torch.where(probabilities[:, bound.number] >= bound.threshold, bound.number, numbers)

    def bounded(self, bound: MissBound) -> "Classifier":
        return replace(self, miss_bound=bound)

    def predict(self, features: Tensor) -> list[str]:
        return self.answers(self.probabilities(features))[0]

    def guesses(self, features: Tensor) -> list[tuple[float, str]]:
        """Labels for one image's `features` [D], with their chances, the likeliest first."""
        chances = self.probabilities(features[None])[0].tolist()
        return sorted(zip(chances, self.classes, strict=True), reverse=True)

    def margins(self, features: Tensor) -> Tensor:
        """[B] in 0..1: how much likelier each image's answer is than the next best."""
        two_best = self.probabilities(features).topk(2).values
        return two_best[:, 0] - two_best[:, 1]

    def evidence(self, features: Tensor) -> Tensor:
        """[B, classes]: what speaks for each class."""
        logits = self.logits(features)
        return logits - logits.mean(dim=1, keepdim=True)

    def decisions(self, probabilities: Tensor) -> dict[str, Tensor]:
        """What an export gives beside the probabilities, by name."""
        return {"answer": self.chosen(probabilities)} if self.miss_bound else {}

    def thresholds_by_class(self) -> dict[str, float] | None:
        bound = self.miss_bound
        return {self.classes[bound.number]: bound.threshold} if bound else None

    def relies_on_patterns(self, count: int) -> bool:
        """Whether the patterns, which are the last `count` features, carry much of the weight."""
        return count > 0 and bool(self.weight[:, -count:].norm() > _GOOD_PART * self.weight.norm())

    def heat(self, patterns: Tensor, numbers: Tensor) -> Tensor:
        """How much each patch [B, rows, columns] speaks for or against its image's class [B].

        `patterns` [B, rows, columns, K] are the last K features' parts. One is a clear sign.
        """
        weights = unit(self.weight[:, -patterns.shape[-1] :])[numbers]
        return (patterns * weights[:, None, None]).sum(dim=-1).abs()

    def anomaly_scores(self, features: Tensor) -> Tensor:
        """[B]: over zero where the alarm rings. With no alarm, it is minus the confidence."""
        if self.alarm is None:
            return -self.probabilities(features).amax(dim=1)
        return self.alarm.excess(features)

    def unfamiliar(self, features: Tensor) -> Tensor:
        return torch.cat([self.anomaly_scores(each) > 0 for each in features.split(_BLOCK)])

    def was_labelled(self, digests: Iterable[int]) -> Tensor:
        """For each image, whether it is one whose label was learnt from, under whatever name."""
        known = set() if self.label_digests is None else set(self.label_digests.tolist())
        return torch.tensor([each in known for each in digests], dtype=torch.bool)

    def tensors(self) -> dict[str, Tensor]:
        """All that is saved of it, by name."""
        parts = ((PREFIX, self), (PREFIX, self.alarm), (f"{PREFIX}held_out.", self.held_out))
        return {
            prefix + name: value
            for prefix, part in parts
            for name, value in (vars(part) if part else {}).items()
            if isinstance(value, Tensor)
        }


@dataclass(frozen=True, kw_only=True)
class MultiLabelClassifier(Classifier):
    """It gives an image every class whose probability reaches that class's threshold."""

    syntax: ClassVar[LabelSyntax] = SEVERAL_CLASSES

    bias: Tensor  # [classes]
    thresholds: Tensor  # [classes]

    def logits(self, features: Tensor) -> Tensor:
        return super().logits(features) + self.bias

    def probabilities(self, features: Tensor) -> Tensor:
        return self.logits(features).sigmoid()

    def answers(self, probabilities: Tensor) -> tuple[list[str], Tensor]:
        """The chance is that of every class being right, if they err independently."""
        given = probabilities >= self.thresholds
        labels = [self.syntax.label_of(compress(self.classes, row)) for row in given.tolist()]
        return labels, probabilities.where(given, 1 - probabilities).prod(dim=1)

    def bounded(self, bound: MissBound) -> Classifier:
        thresholds = self.thresholds.clone()
        thresholds[bound.number].clamp_(max=bound.threshold)
        lowered = replace(bound, threshold=float(thresholds[bound.number]))
        return replace(self, thresholds=thresholds, miss_bound=lowered)

    def guesses(self, features: Tensor) -> list[tuple[float, str]]:
        labels, confidences = self.answers(self.probabilities(features[None]))
        return [(float(confidences[0]), labels[0])]

    def margins(self, features: Tensor) -> Tensor:
        """Of the class that is most in doubt."""
        return (2 * self.probabilities(features) - 1).abs().amin(dim=1)

    def evidence(self, features: Tensor) -> Tensor:
        return self.logits(features)

    def decisions(self, probabilities: Tensor) -> dict[str, Tensor]:
        return {"present": probabilities >= self.thresholds}

    def thresholds_by_class(self) -> dict[str, float]:
        return dict(zip(self.classes, self.thresholds.tolist(), strict=True))


@dataclass(frozen=True, kw_only=True)
class NoveltyClassifier(Classifier):
    """It answers its first class, or `ANOMALOUS` where its alarm rings. Its weights are not used.

    It has seen no anomaly, so its probabilities only say how far an image is from the threshold.
    """

    syntax: ClassVar[LabelSyntax] = NORMAL_OR_NOT

    steepness: Tensor  # of the log odds, with the anomaly score

    @classmethod
    def of(cls, name: str, alarm: NoveltyAlarm, width: int) -> "NoveltyClassifier":
        mean, weight = torch.zeros(width), torch.zeros(2, width)
        return cls((name, ANOMALOUS), mean, weight, alarm, steepness=torch.tensor(_STEEPNESS))

    def logits(self, features: Tensor) -> Tensor:
        assert self.alarm
        odds = self.steepness * self.alarm.excess(features)
        return torch.stack([-odds, odds], dim=1) / 2

    def evidence(self, features: Tensor) -> Tensor:
        """Whatever the answer, what speaks for an anomaly."""
        return self.logits(features)[:, [1, 1]]

    def relies_on_patterns(self, count: int) -> bool:
        return count > 0

    def heat(self, patterns: Tensor, numbers: Tensor) -> Tensor:
        """Nil up to a normal image's most novel patches, and one where a patch rings the alarm."""
        assert self.alarm
        usual, spread = self.alarm.usual[-1], self.alarm.spread[-1]
        heat = (on_log_scale(patterns[..., 0]) - usual) / (spread * self.alarm.edge)
        return heat.clamp(min=0) + _FAINT * patterns[..., 0].clamp(min=0)


def load_classifier(classes: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Classifier | None:
    """The classifier among a model's `tensors`, or None if it is damaged."""

    def part(kind: Any, prefix: str) -> Any:
        names = [each.name for each in fields(kind) if prefix + each.name in tensors]
        # Copies, since Windows cannot replace or remove a file that is still mapped.
        return kind(**{name: tensors[prefix + name].clone() for name in names}) if names else None

    is_of_one_class = f"{PREFIX}steepness" in tensors
    try:
        mean, weight = (tensors[PREFIX + name].clone() for name in ("mean", "weight"))
        alarm = part(NoveltyAlarm if is_of_one_class else Alarm, PREFIX)
        held_out = part(Answers, f"{PREFIX}held_out.")
    except (KeyError, TypeError):  # a tensor is missing
        return None
    if weight.shape != (len(classes), len(mean)) or (is_of_one_class and not alarm):
        return None
    names = [PREFIX + name for name in ("label_digests", "bias", "thresholds", "steepness")]
    rest: dict[str, Any] = {
        name.removeprefix(PREFIX): tensors[name].clone() for name in names if name in tensors
    }
    by_class = [rest[name].shape for name in ("bias", "thresholds") if name in rest]
    if by_class and by_class != [(len(classes),)] * 2:
        return None
    kind = (
        MultiLabelClassifier if by_class else NoveltyClassifier if is_of_one_class else Classifier
    )
    return kind(classes, mean, weight, alarm, held_out, **rest)
