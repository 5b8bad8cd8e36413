"""The protocols that need only each image's frozen features: lowshot, knn and transfer."""

from dataclasses import replace

from fewlabel.classify.estimate import measure
from fewlabel.classify.neighbours import knn_votes
from fewlabel.classify.probe import PENALTY, fit_probe
from fewlabel.data.labels.labelled import Labelled
from fewlabel.evaluation.context import ProtocolContext, Scored
from fewlabel.evaluation.subsets import hold_out
from fewlabel.models.classifier import Classifier

_PENALTIES = [10 ** (power / 2) for power in range(2, -9, -1)]  # a tie goes to the strongest


def lowshot(context: ProtocolContext, train: Labelled, penalty: float = PENALTY) -> Scored:
    classifier, test = _probe(context, train, penalty), context.features(context.test)
    return Scored(test.names, list(classifier.classes), classifier.probabilities(test.features))


def knn(context: ProtocolContext, train: Labelled) -> Scored:
    known, test = context.features(train.images), context.features(context.test)
    labels = train.of(known.names)
    return Scored(test.names, sorted(set(labels)), knn_votes(known.features, labels, test.features))


def transfer(context: ProtocolContext, train: Labelled) -> Scored:
    """Choose the penalty on a validation split, then refit on all the labels."""
    rest, held = hold_out(train, seed=context.asked.seed)
    validation = context.features(held.images)

    def accuracy(penalty: float) -> float:
        predicted = _probe(context, rest, penalty).predict(validation.features)
        return measure(predicted, held.of(validation.names)).accuracy

    penalty = max(_PENALTIES, key=accuracy)
    return replace(lowshot(context, train, penalty), chosen={"penalty": penalty})


def _probe(context: ProtocolContext, train: Labelled, penalty: float) -> Classifier:
    known = context.features(train.images)
    return fit_probe(known.features, train.of(known.names), penalty=penalty, plain_mean=True)
