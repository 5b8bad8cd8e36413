"""The verdict on a classifier and what to do next, in the words that every view of it uses.

A score from a few labels swings with each new one. So the advice to label more rests on counts,
on the mean of all the classes, or on a whole interval, and never on one class's point estimate.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from fewlabel.classify.estimate import Tally, found_of_each
from fewlabel.errors import counted, some_of
from fewlabel.results import Advice, Estimate

ENOUGH_RANDOM = 30  # labels, for an accuracy that can be quoted
_ENOUGH_FOR_A_CLASS, _ENOUGH_TO_JUDGE = 5, 10  # labels to learn it from, and images to check it on
_WEAK_SCORE = 0.7
_RARE = 0.25  # of the commonest class's share
_MOST_NAMED = 3
_NEARLY_ALL = 0.98  # an interval that reaches lower cannot support "996 in 1,000"

_COMMANDS = {
    "label": "fewlabel label RUN IMAGES --labels LABELS",
    "sample": "fewlabel label RUN IMAGES --labels audit.csv --random",
    "use": "fewlabel predict RUN NEW_IMAGES --out predictions.csv",
}
_COMMANDS_FOR_EMBEDDINGS = _COMMANDS | {
    "label": "fewlabel suggest none EMBEDDINGS --labels LABELS --out next.csv",
    "sample": "fewlabel suggest none EMBEDDINGS --labels LABELS --random --out audit.csv",
}


def weak_classes(scores: Mapping[str, Estimate]) -> list[str]:
    """The classes whose score is low beyond doubt, the weakest first."""
    return [name for name in _weakest_first(scores) if scores[name].high < _WEAK_SCORE]


def is_like_guessing(recall: Mapping[str, Estimate]) -> bool:
    """Whether the recalls might add up to one, as those of any rule that ignores the image do."""
    margin = math.hypot(*(each.accuracy - each.low for each in recall.values()))
    return len(recall) > 1 and sum(each.accuracy for each in recall.values()) - margin <= 1


def headline(
    accuracy: Estimate | None,
    recall: Mapping[str, Estimate],
    counts: Tally,  # of the images that `recall` is from
    shares: Mapping[str, float],  # of the collection, if they are known
    *,
    kind: str,  # of those images: "test" or "labelled"
) -> str:
    """How good the model is. Rare and weak classes come first, as a high accuracy can hide them."""
    if accuracy is None:
        return "The labels are too few to say how accurate this model is."
    found, commonest = found_of_each(counts), max(shares.values(), default=0)
    rare = [name for name in _weakest_first(recall) if shares.get(name, 1) < _RARE * commonest]
    first = [name for name in dict.fromkeys([*rare, *weak_classes(recall)]) if name in found]
    overall = _how_many_are_right(accuracy)
    if is_like_guessing(recall):
        overall += " The model is not clearly better than guessing."
    if not first:
        return overall[0].upper() + overall[1:]
    named, others = first[:_MOST_NAMED], first[_MOST_NAMED:]
    parts = ["{:,} of the {:,} {!r}".format(*found[name], name) for name in named]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    sentence = f"The model found {listed} {kind} images"
    if others:
        right, total = map(sum, zip(*map(found.__getitem__, others), strict=True))
        more = "1 more class" if len(others) == 1 else f"{len(others):,} more classes"
        sentence += f", and {right:,} of the {total:,} in {more}"
    elif not weak_classes(recall) and all(found[name][1] < _ENOUGH_TO_JUDGE for name in named):
        sentence += ", too few to judge by"
    return f"{sentence}. In all, {overall}"


def advise(
    counts: Mapping[str, int],  # of labels, by class
    scores: Mapping[str, Estimate],  # of the classes that could be measured
    *,
    doubts: int = 0,
    sampled: int = 0,  # labels that were drawn at random, or test images
    has_unlabelled: bool = True,
    is_guessing: bool = False,
    measurer: str = "`audit`",  # what takes a sample
) -> Advice:
    """The one thing to do next."""
    check = check_first(doubts)
    more = "Label more images" if has_unlabelled else "Every image has a label. Collect more"
    if not scores:
        return Advice("label", f"{more}, until each class has two that are unrelated.")
    if is_guessing:
        return Advice("label", f"Do not use this model yet. {check}{more} of every class.")
    low = [name for name in _weakest_first(scores) if scores[name].accuracy < _WEAK_SCORE]
    if statistics.fmean(each.accuracy for each in scores.values()) < _WEAK_SCORE:
        return Advice("label", f"{check}{more} of {some_of(low)}: the model often errs on them.")
    if weak := weak_classes(scores):
        return Advice("label", f"{check}{more} of {some_of(weak)}: the model often errs on them.")
    is_measured = sampled >= ENOUGH_RANDOM
    few = [
        name
        for name, count in counts.items()
        if name not in scores or (count < _ENOUGH_FOR_A_CLASS and not is_measured)
    ]
    if few:
        return Advice("label", f"{check}{more} of {some_of(few)}: there are too few to go by.")
    later = f" It may be weakest on {some_of(low, limit=_MOST_NAMED)}." if low else ""
    if is_measured or not has_unlabelled:
        return Advice("use", f"{check}Use the model.{later}")
    return Advice(
        "sample",
        f"{check}Before you quote the model's score, label a random sample and give it to "
        f"{measurer}.{later}",
    )


def check_first(doubts: int) -> str:
    return f"Check the {counted(doubts, 'doubtful label')} first. " if doubts else ""


def command_for(advice: Advice, *, embeddings: bool = False, flags: Sequence[str] = ()) -> str:
    """The command that follows the advice, with placeholders in capitals.

    `flags` are for reading the labels, which a command that is given the run does not need.
    """
    command = (_COMMANDS_FOR_EMBEDDINGS if embeddings else _COMMANDS)[advice.action]
    return command if "RUN" in command else " ".join([command, *flags])


def _weakest_first(scores: Mapping[str, Estimate]) -> list[str]:
    return sorted(scores, key=lambda name: scores[name].accuracy)


def _how_many_are_right(estimate: Estimate) -> str:
    """A sentence in lower case. Just under 100%, a wide interval gives its low end instead."""
    if math.isclose(estimate.accuracy, 1, abs_tol=1e-6):
        return "every image that was checked got the right class."
    if round(100 * estimate.accuracy) == 100 and estimate.low < _NEARLY_ALL:
        return f"at least {int(100 * estimate.low)} in 100 images probably get the right class."
    total = 100  # or as many as it takes to show that some are missed
    while round(estimate.accuracy * total) == total:
        total *= 10
    return f"about {round(estimate.accuracy * total):,} in {total:,} images get the right class."
