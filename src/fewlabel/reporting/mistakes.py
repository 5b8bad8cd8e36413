"""Pictures of the common confusions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from fewlabel.reporting.classes import ClassRow
from fewlabel.reporting.confusions import Confusion, commonest
from fewlabel.reporting.gallery import Gallery
from fewlabel.reporting.pictures import Picture
from fewlabel.storage.evidence import MOST_OF_A_KIND, Answer

_COMMON, _WEAKEST_CLASSES = 6, 3
_MOST_PICTURES = 112  # many ties get fewer pictures each, down to one and its comparison


@dataclass(frozen=True)
class Mistake:
    confusion: Confusion
    pictures: list[Picture]
    comparison: Picture | None  # an image that really is of the predicted class


@dataclass(frozen=True)
class Mistakes:
    shown: list[Mistake]
    common: int  # confusions, of which there may be too many to show
    total: int


def common_confusions(ranked: list[Confusion], classes: Sequence[ClassRow]) -> list[Confusion]:
    """The commonest of each of the weakest classes, and the commonest of all. Ties count."""
    recalls = [row.recall.accuracy for row in classes[:_WEAKEST_CLASSES] if row.recall]
    limit = max(recalls, default=0)
    weakest = [row.taken_for for row in classes if row.recall and row.recall.accuracy <= limit]
    groups = [*weakest, commonest(ranked, _COMMON)]
    return list(dict.fromkeys(filter(None, chain(*zip_longest(*groups)))))


def pictured_mistakes(
    ranked: list[Confusion],
    classes: Sequence[ClassRow],  # the weakest first
    answers: Sequence[Answer],
    gallery: Gallery | None,
) -> Mistakes | None:
    if not (answers and ranked):
        return None
    common = common_confusions(ranked, classes)
    shown = sorted(common[: _MOST_PICTURES // 2], key=lambda each: -each.share)
    count = min(MOST_OF_A_KIND, _MOST_PICTURES // len(shown) - 1)
    paths = defaultdict[tuple[str, str], list[str]](list)
    for answer in answers:
        paths[answer.label, answer.predicted].append(answer.path)
    wrong = [paths[each.label, each.predicted][:count] for each in shown]
    # An image of each class: one that got the right answer, if any did.
    true = {each.label: each.path for each in sorted(answers, key=lambda each: each.is_right)}
    others = [true.get(each.predicted, "") for each in shown]
    # In turns, so that each confusion has a picture if the time runs out.
    names = filter(None, chain(*zip_longest(*wrong), others))
    found = gallery.pictures(names, gallery.seconds / 4) if gallery else {}
    mistakes = [
        Mistake(confusion, [found.get(name, Picture("", name)) for name in own], found.get(other))
        for confusion, own, other in zip(shown, wrong, others, strict=True)
    ]
    return Mistakes(mistakes, len(common), len(ranked))
