"""Low-shot logistic regression and k-NN, on any function from images to features."""

import random
import statistics
from collections.abc import Callable, Sequence

import torch

from fewlabel.classify.estimate import measure
from fewlabel.classify.neighbours import knn_predict
from fewlabel.classify.probe import fit_probe
from fewlabel.data.labels import Labelled
from fewlabel.data.scan import Images
from fewlabel.errors import InputError
from fewlabel.inference.embed import Embedded
from fewlabel.results import ProtocolScore

Embed = Callable[[Images], Embedded]


def require_shots(train: Labelled, shots: int) -> None:
    counts = train.counts()
    rarest = min(counts, key=counts.__getitem__)
    if counts[rarest] < shots:
        raise InputError(
            f"Each class needs {shots} readable training images, but {rarest!r} has "
            f"{counts[rarest]}. Add images, or use --shots {counts[rarest]}."
        )


def draw_shots(train: Labelled, shots: int, *, seed: int, draw: int) -> list[str]:
    """Names of `shots` random images a class. With more shots, a draw only gains images."""
    by_class: dict[str, list[str]] = {}
    for name, label in train.labels.items():
        by_class.setdefault(label, []).append(name)
    generator = random.Random(f"{seed} {draw}")
    for names in by_class.values():
        generator.shuffle(names)
    return [name for names in by_class.values() for name in names[:shots]]


def lowshot(
    embed: Embed, train: Labelled, test: Labelled, *, shots: Sequence[int], draws: int, seed: int
) -> list[ProtocolScore]:
    """Fit a probe on each draw. Only the training images that some draw needs are embedded."""
    known: dict[str, torch.Tensor] = {}
    while True:
        require_shots(train, max(shots))
        drawn = {n for d in range(draws) for n in draw_shots(train, max(shots), seed=seed, draw=d)}
        if not (wanted := {n: train.images[n] for n in sorted(drawn) if n not in known}):
            break
        embedded = embed(wanted)
        known.update(zip(embedded.names, embedded.features, strict=True))
        # Draw again without the files that proved unreadable.
        train = train.only(n for n in train.images if n in known or n not in wanted)
    queries = embed(test.images)
    scores = []
    for count in shots:
        accuracies = []
        for draw in range(draws):
            names = draw_shots(train, count, seed=seed, draw=draw)
            features = torch.stack([known[name] for name in names])
            classifier = fit_probe(features, train.of(names))
            accuracies.append(_accuracy(classifier.predict(queries.features), queries, test))
        spread = statistics.stdev(accuracies) if draws > 1 else 0.0
        scores.append(ProtocolScore(count, statistics.mean(accuracies), spread, draws))
    return scores


def knn(embed: Embed, train: Labelled, test: Labelled) -> list[ProtocolScore]:
    known, queries = embed(train.images), embed(test.images)
    labels = train.of(known.names)
    accuracy = _accuracy(knn_predict(known.features, labels, queries.features), queries, test)
    return [ProtocolScore(None, accuracy, 0.0, 1)]


def _accuracy(predicted: Sequence[str], queries: Embedded, test: Labelled) -> float:
    return measure(predicted, test.of(queries.names)).accuracy
