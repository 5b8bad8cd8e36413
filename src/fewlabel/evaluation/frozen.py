"""The protocols that need only each image's frozen features: lowshot, knn and transfer."""

from dataclasses import replace

from fewlabel.classify.estimate import measure
from fewlabel.classify.neighbours import knn_votes
from fewlabel.classify.probe import PENALTY, fit_probe
from fewlabel.data.labels.labelled import Labelled
from fewlabel.evaluation.context import Bench, Scored
from fewlabel.evaluation.subsets import hold_out
from fewlabel.models.bundle import Classifier

_PENALTIES = [10 ** (power / 2) for power in range(2, -9, -1)]  # a tie goes to the strongest


def lowshot(bench: Bench, train: Labelled, penalty: float = PENALTY) -> Scored:
    classifier, test = _probe(bench, train, penalty), bench.features(bench.test)
    return Scored(test.names, list(classifier.classes), classifier.probabilities(test.features))


def knn(bench: Bench, train: Labelled) -> Scored:
    known, test = bench.features(train.images), bench.features(bench.test)
    labels = train.of(known.names)
    return Scored(test.names, sorted(set(labels)), knn_votes(known.features, labels, test.features))


def transfer(bench: Bench, train: Labelled) -> Scored:
    """Choose the penalty on a validation split, then refit on all the labels."""
    rest, held = hold_out(train, seed=bench.asked.seed)
    validation = bench.features(held.images)

    def accuracy(penalty: float) -> float:
        predicted = _probe(bench, rest, penalty).predict(validation.features)
        return measure(predicted, held.of(validation.names)).accuracy

    penalty = max(_PENALTIES, key=accuracy)
    return replace(lowshot(bench, train, penalty), chosen={"penalty": penalty})


def _probe(bench: Bench, train: Labelled, penalty: float) -> Classifier:
    known = bench.features(train.images)
    return fit_probe(known.features, train.of(known.names), penalty=penalty, plain_mean=True)
