"""A few images of each right and wrong answer, which a run records for its report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fewlabel.classify.estimate import Tally, tally
from fewlabel.tasks import Task

MOST_OF_A_KIND = 3


@dataclass(frozen=True)
class Answer:
    """The class that was predicted for a test image, or for a labelled one that was held out."""

    path: str
    label: str
    predicted: str

    @property
    def is_right(self) -> bool:
        return self.label == self.predicted


def by_class(
    task: Task, paths: Iterable[str], labels: Iterable[str], predicted: Iterable[str]
) -> list[Answer]:
    rows = zip(paths, labels, predicted, strict=True)
    return [Answer(path, *pair) for path, label, own in rows for pair in task.pairs(label, own)]


def tallied(answers: list[Answer]) -> Tally:
    return tally([each.predicted for each in answers], [each.label for each in answers])


def some_answers(answers: Iterable[Answer]) -> list[Answer]:
    """The first few images for each pair of a true and a predicted class."""
    seen, kept = Counter[tuple[str, str]](), []
    for answer in dict.fromkeys(answers):
        seen[answer.label, answer.predicted] += 1
        if seen[answer.label, answer.predicted] <= MOST_OF_A_KIND:
            kept.append(answer)
    return kept
