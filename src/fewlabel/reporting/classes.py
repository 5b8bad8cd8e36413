"""The report's table of classes."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from fewlabel.classify.estimate import Tally
from fewlabel.reporting.confusions import Confusion, commonest
from fewlabel.results import Estimate, FitResult


@dataclass(frozen=True)
class ClassRow:
    name: str
    labels: int
    recall: Estimate | None
    precision: float | None
    taken_for: list[Confusion]  # its commonest mistake, and those that tie with it


def class_rows(result: FitResult, counts: Tally, ranked: list[Confusion]) -> list[ClassRow]:
    """The weakest first, and those that were not measured last."""
    recall = result.recall_intervals or result.estimated_recall_intervals
    predicted, right = Counter[str](), Counter[str]()
    for label, answer, count in counts:
        predicted[answer] += count
        right[answer] += count * (label == answer)
    mistakes = defaultdict[str, list[Confusion]](list)
    for confusion in ranked:
        mistakes[confusion.label].append(confusion)

    def row(name: str) -> ClassRow:
        precision = right[name] / predicted[name] if predicted[name] else None
        tied, labels = commonest(mistakes[name], 1), result.counts.get(name, 0)
        return ClassRow(name, labels, recall.get(name), precision, tied)

    rows = map(row, sorted({*result.counts, *recall}))
    return sorted(rows, key=lambda row: row.recall.accuracy if row.recall else 2)
