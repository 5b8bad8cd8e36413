"""What the labelled images alone say about accuracy."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fewlabel.classify.probe import fit_probe
from fewlabel.losses.numerics import unit
from fewlabel.request import ClassWeights
from fewlabel.results import Estimate, Measurement, wilson

_FOLDS = 5
_HELD_OUT_ENOUGH = 500  # predictions; beyond this, other splits hardly move the mean


def cross_validate(
    features: Tensor, labels: Sequence[str], *, seed: int, weights: ClassWeights = None
) -> Estimate | None:
    """Accuracy over repeated stratified folds, which depend only on the labels and the seed.

    A class's only image is never held out, so with one label a class there is no estimate.
    """
    counts = Counter(labels)
    testable = [row for row, label in enumerate(labels) if counts[label] > 1]
    if not testable:
        return None
    generator = random.Random(seed)
    hits: list[bool] = []
    for _ in range(min(5, max(1, _HELD_OUT_ENOUGH // len(testable)))):
        generator.shuffle(testable)
        dealt = sorted(testable, key=labels.__getitem__)
        for fold in range(min(_FOLDS, len(dealt))):
            held = dealt[fold::_FOLDS]
            rest = sorted(set(range(len(labels))) - set(held))
            classifier = fit_probe(features[rest], [labels[row] for row in rest], weights=weights)
            predicted = classifier.predict(features[held])
            hits += [guess == labels[row] for guess, row in zip(predicted, held, strict=True)]
    # Repeats add no images, so they do not narrow the interval.
    return wilson(statistics.fmean(hits), len(testable))


def class_separation(features: Tensor, labels: Sequence[str]) -> float | None:
    """Mean average precision of finding each image's classmates by similarity.

    It uses every pair of images, so it ranks encoders with less noise than an accuracy does.
    """
    index = {name: number for number, name in enumerate(sorted(set(labels)))}
    numbers = torch.tensor([index[label] for label in labels])
    vectors = unit(features - features.mean(dim=0))
    queries = (numbers.bincount()[numbers] > 1).nonzero()[:, 0]
    if not len(queries):
        return None
    queries = queries[:: 1 + len(queries) // _HELD_OUT_ENOUGH]
    similarity = (vectors[queries] @ vectors.T).scatter_(1, queries[:, None], -2.0)
    ranked = similarity.argsort(dim=1, descending=True, stable=True)[:, :-1]  # itself comes last
    hits = numbers[ranked] == numbers[queries, None]
    precision = hits.cumsum(dim=1) / torch.arange(1, len(labels))
    return float(((precision * hits).sum(dim=1) / hits.sum(dim=1)).mean())


def measure(predicted: Sequence[str], truth: Sequence[str]) -> Measurement:
    """Score predictions. Classes match by name; one that was never labelled counts as missed."""
    right = sum(guess == label for guess, label in zip(predicted, truth, strict=True))
    balanced = statistics.fmean(recall(predicted, truth).values())
    return Measurement(right / len(truth), balanced, len(truth))


def recall(predicted: Sequence[str], truth: Sequence[str]) -> dict[str, float]:
    """The share of each class's images that were given their class."""
    right = Counter(label for guess, label in zip(predicted, truth, strict=True) if guess == label)
    return {name: right[name] / total for name, total in sorted(Counter(truth).items())}


def top_classes(scores: Tensor, classes: Sequence[str]) -> list[str]:
    return [classes[number] for number in scores.argmax(dim=1).tolist()]


def top5_accuracy(scores: Tensor, classes: Sequence[str], truth: Sequence[str]) -> float:
    """How often the true class is among the five best `scores` [M, classes]. Ties count against."""
    index = {name: number for number, name in enumerate(classes)}
    numbers = torch.tensor([index.get(label, -1) for label in truth])
    own = scores.gather(1, numbers.clamp(min=0)[:, None])
    return float((((scores >= own).sum(dim=1) <= 5) & (numbers >= 0)).double().mean())
