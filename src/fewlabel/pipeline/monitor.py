"""k-NN accuracy as training goes. It is only logged: no choice depends on it."""

from fewlabel.classify.estimate import measure, top_classes
from fewlabel.classify.neighbours import knn_votes
from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.scan import first
from fewlabel.features.extract import Features, embed_images
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.pipeline.inputs import Inputs
from fewlabel.train.loop import Monitor

_ENOUGH_LABELS, _ENOUGH_A_CLASS, _ENOUGH_TEST = 2000, 20, 1000


def knn_monitor(
    learning: Bundle, inputs: Inputs, store: FeatureStore, *, every: int | None
) -> Monitor | None:
    """Score the test images or, without any, each labelled image by the others."""
    labelled, test = inputs.labelled, inputs.test
    if not (every and labelled):
        return None
    count = max(_ENOUGH_LABELS, _ENOUGH_A_CLASS * len(labelled.counts()))

    def embed(images: Labelled, count: int) -> Features:
        return embed_images(learning, first(images.images, count), store.hardware, store.skipped)

    def accuracy() -> dict[str, float]:
        known = embed(labelled, count)
        queries = embed(test, _ENOUGH_TEST) if test else known
        learning.encoder.train()
        labels = labelled.of(known.names)
        votes = knn_votes(known.features, labels, queries.features, leave_own_out=not test)
        predicted = top_classes(votes, sorted(set(labels)))
        return {"knn_accuracy": measure(predicted, (test or labelled).of(queries.names)).accuracy}

    return Monitor(every, accuracy)
