"""Running a protocol on each draw of labels, and scoring it. Only here are test labels read."""

import statistics
from collections.abc import Callable

from fewlabel.classify.estimate import measure, recall, top5_accuracy, top_classes
from fewlabel.data.labels.labelled import Labelled
from fewlabel.evaluation import frozen
from fewlabel.evaluation.context import ProtocolContext, Scored
from fewlabel.evaluation.finetune import finetune
from fewlabel.evaluation.linear import linear
from fewlabel.evaluation.subsets import Subsets
from fewlabel.results import ProtocolScore

_PROTOCOLS: dict[str, Callable[[ProtocolContext, Labelled], Scored]] = {
    "lowshot": frozen.lowshot,
    "knn": frozen.knn,
    "transfer": frozen.transfer,
    "linear": linear,
    "finetune": finetune,
    "partial": finetune,
}


def score(context: ProtocolContext, subsets: Subsets, test: Labelled) -> ProtocolScore:
    top1, top5, balanced, chosen, recalls = [], [], [], [], []
    for number, train in enumerate(subsets.draws):
        seeded = context.with_seed((context.asked.seed + number) % 2**63)
        scored = _PROTOCOLS[context.asked.protocol](seeded, train)
        truth = test.of(scored.names)
        predicted = top_classes(scored.scores, scored.classes)
        measured = measure(predicted, truth)
        recalls.append(recall(predicted, truth))
        top1.append(measured.accuracy)
        balanced.append(measured.balanced_accuracy)
        top5.append(top5_accuracy(scored.scores, scored.classes, truth))
        chosen.append(scored.chosen)
    return ProtocolScore(
        shots=subsets.shots,
        accuracy=statistics.mean(top1),
        std=statistics.stdev(top1) if len(top1) > 1 else 0.0,
        draws=len(top1),
        top5=statistics.mean(top5),
        balanced_accuracy=statistics.mean(balanced),
        labels=len(subsets.draws[0].images.keys() - context.store.skipped.keys()),
        percent=subsets.percent,
        subsets=subsets.files,
        chosen=chosen if any(chosen) else [],
        recall={name: statistics.mean(each[name] for each in recalls) for name in recalls[0]},
    )
