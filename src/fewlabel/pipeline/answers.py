"""A few images of each right and wrong answer, which a run records for its report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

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


def some_answers(
    paths: Iterable[str], labels: Iterable[str], predicted: Iterable[str]
) -> list[Answer]:
    """The first few images for each pair of a true and a predicted class."""
    seen, kept = Counter[tuple[str, str]](), []
    for answer in dict.fromkeys(map(Answer, paths, labels, predicted)):
        seen[answer.label, answer.predicted] += 1
        if seen[answer.label, answer.predicted] <= MOST_OF_A_KIND:
            kept.append(answer)
    return kept
