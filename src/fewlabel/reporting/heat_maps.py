"""Heat maps of a few right and wrong answers."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from fewlabel.data.label_syntax import NO_CLASS, LabelSyntax
from fewlabel.features.heat import heat_map, lit
from fewlabel.reporting.classes import Confusion
from fewlabel.reporting.gallery import Gallery, address
from fewlabel.storage.evidence import Answer

_OF_EACH_KIND = 4


@dataclass(frozen=True)
class HeatMap:
    answer: Answer  # with no label if the true class is unknown
    plain: str  # addresses of pictures
    lit: str


def heat_maps(
    gallery: Gallery, answers: Sequence[Answer], ranked: Sequence[Confusion]
) -> Iterator[HeatMap]:
    """What counts for the predicted class. Right and wrong take turns, until the time is up."""
    if not (classifier := gallery.bundle.classifier):
        return
    readable = [answer for answer in answers if answer.path in gallery.images]
    chosen = _right_and_wrong(readable, ranked) or _unchecked(gallery, classifier.syntax)
    by_path = {answer.path: answer for answer in chosen}
    deadline = time.monotonic() + gallery.seconds / 5
    for done, (path, inputs, plain) in enumerate(gallery.inputs(by_path), 1):
        answer = by_path[path]
        heat = heat_map(gallery.encoder, classifier, inputs, answer.predicted)
        if heat is None:
            return
        yield HeatMap(answer, address(plain), address(lit(plain, heat)))
        if time.monotonic() > deadline and done >= 2:
            return


def _right_and_wrong(answers: Sequence[Answer], ranked: Sequence[Confusion]) -> list[Answer]:
    """An image of each commonest confusion, and right answers, first of the same classes."""
    first = {(each.label, each.predicted): each for each in reversed(answers)}
    # A class that was missed, and taken for no other, leaves no answer to explain.
    pairs = ((each.label, each.predicted) for each in ranked if each.predicted != NO_CLASS)
    wrong = [first[pair] for pair in pairs if pair in first][:_OF_EACH_KIND]
    classes = dict.fromkeys([*(each.predicted for each in wrong), *(a.label for a in answers)])
    right = [first[name, name] for name in classes if (name, name) in first][:_OF_EACH_KIND]
    return [answer for answer in chain(*zip_longest(right, wrong)) if answer]


def _unchecked(gallery: Gallery, syntax: LabelSyntax) -> list[Answer]:
    """An image of each predicted class, for a run that has no answers with a known truth."""
    rows = gallery.predicted.items()
    paths = {name: path for path, label in rows for name in syntax.classes_in(label)}
    return [Answer(path, "", name) for name, path in paths.items()][: 2 * _OF_EACH_KIND]
