"""Splits of the labelled images. They depend only on the labels, their groups and the seed."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

FOLDS = 5
HELD_OUT_ENOUGH = 500  # predictions; beyond this, other splits hardly move the mean

Groups = Sequence[Hashable] | None  # for each row; rows that share one are related


@dataclass(frozen=True)
class Fold:
    rest: list[int]
    held: list[int]
    voters: list[int] | None = None  # the labels that weigh the representations, if not `rest`


def folds(labels: Sequence[str], groups: Groups, *, seed: int) -> list[Fold]:
    """Five stratified folds of whole groups, repeated up to five times.

    A class's only image, or only group, is never held out.
    """
    members = defaultdict(list)
    for row in range(len(labels)):
        members[groups[row] if groups else row].append(row)
    spans = Counter(label for rows in members.values() for label in {labels[row] for row in rows})
    testable = [rows for rows in members.values() if all(spans[labels[row]] > 1 for row in rows)]
    count, generator = sum(map(len, testable)), random.Random(seed)

    def commonest(rows: list[int]) -> str:
        return Counter(labels[row] for row in rows).most_common(1)[0][0]

    def repeated() -> Iterator[Fold]:
        for _ in range(min(5, max(1, HELD_OUT_ENOUGH // count))):
            generator.shuffle(testable)
            dealt = sorted(testable, key=commonest)
            for number in range(min(FOLDS, len(dealt))):
                held = [row for rows in dealt[number::FOLDS] for row in rows]
                yield Fold(sorted(set(range(len(labels))) - set(held)), held)

    return [f for f in repeated() if len({labels[row] for row in f.rest}) > 1] if count else []


def thinned(fold: Fold, labels: Sequence[str], share: float, *, seed: int) -> Fold:
    """With this share of each class's labels to learn from, and at least one.

    So few would weigh the representations by chance, so those keep the whole fold's votes.
    """
    by_class, generator = defaultdict(list), random.Random(f"{seed} {fold.held[0]}")
    for row in fold.rest:
        by_class[labels[row]].append(row)
    kept = (generator.sample(rows, max(1, round(share * len(rows)))) for rows in by_class.values())
    return Fold(sorted(row for rows in kept for row in rows), fold.held, fold.rest)
