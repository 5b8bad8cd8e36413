"""The verdict on a classifier and what to do next, in the words that every view of it uses."""

import math
from collections.abc import Mapping, Sequence

from fewlabel.errors import counted, some_of
from fewlabel.results import Advice, CurvePoint, Estimate

WEAK_RECALL = 0.7
ENOUGH_RANDOM = 30  # labels, for an accuracy that can be quoted
_WORTHWHILE_GAIN = 0.02  # from the last doubling of the labels
_MOST_NAMED = 3
_NEARLY_ALL = 0.98  # an interval that reaches lower cannot support "996 in 1,000"

_COMMANDS = {
    "label": "fewlabel label RUN IMAGES --labels LABELS",
    "sample": "fewlabel label RUN IMAGES --labels audit.csv --random",
    "use": "fewlabel predict RUN IMAGES --out predictions.csv",
}
_COMMANDS_FOR_EMBEDDINGS = _COMMANDS | {
    "label": "fewlabel suggest none EMBEDDINGS --labels LABELS --out next.csv",
    "sample": "fewlabel suggest none EMBEDDINGS --labels LABELS --random --out audit.csv",
}


def weak_classes(recall: Mapping[str, Estimate]) -> list[str]:
    """The classes that are often missed, the weakest first."""
    weak = (name for name in recall if recall[name].accuracy < WEAK_RECALL)
    return sorted(weak, key=lambda name: recall[name].accuracy)


def headline(accuracy: Estimate | None, recall: Mapping[str, Estimate]) -> str:
    """How good the model is. Weak classes come first, since a high accuracy can hide them."""
    if accuracy is None:
        return "The labels are too few to say how accurate this model is."
    overall = _how_many_are_right(accuracy)
    if not (weak := weak_classes(recall)):
        return overall.capitalize()
    found = ", ".join(f"{recall[name].accuracy:.0%} of {name!r}" for name in weak[:_MOST_NAMED])
    if others := len(weak[_MOST_NAMED:]):
        found += f", and under {WEAK_RECALL:.0%} of {others:,} more"
    if _is_like_guessing(recall):
        found += ", and is not clearly better than guessing"
    return f"The model finds only {found}. In all, {overall}"


def advise(
    counts: Mapping[str, int],  # of labels, by class
    recall: Mapping[str, Estimate],  # of the classes that could be measured
    *,
    doubts: int = 0,
    sampled: int = 0,  # labels that were drawn at random, or test images
    curve: Sequence[CurvePoint] = (),
) -> Advice:
    """The one thing to do next."""
    check = check_first(doubts)
    if len(counts) < 2:
        return Advice("label", "Label images of at least two classes.")
    if not recall:
        return Advice("label", "Label at least two unrelated images of each class.")
    if weak := weak_classes(recall):
        check = f"Do not use this model yet. {check}" if _is_like_guessing(recall) else check
        return Advice("label", f"{check}Label more images. The model often misses {some_of(weak)}.")
    return advise_on_sound(sorted(counts.keys() - recall.keys()), doubts, sampled, curve)


def advise_on_sound(
    unmeasured: Sequence[str],
    doubts: int,
    sampled: int,
    curve: Sequence[CurvePoint],
    *,
    measurer: str = "`audit`",  # what takes a sample
) -> Advice:
    """The one thing to do next, for a model that has no weak class."""
    check = check_first(doubts)
    if unmeasured:
        return Advice(
            "label", f"{check}Label more images of {some_of(unmeasured)}: too few to measure."
        )
    if _is_still_rising(curve):
        return Advice("label", f"{check}Label more images: accuracy was still rising with them.")
    if sampled < ENOUGH_RANDOM:
        return Advice(
            "sample",
            f"{check}Before you quote an accuracy, label a random sample and give it to "
            f"{measurer}.",
        )
    return Advice("use", f"{check}Use the model.")


def check_first(doubts: int) -> str:
    return f"Check the {counted(doubts, 'doubtful label')} first. " if doubts else ""


def command_for(advice: Advice, *, embeddings: bool = False, flags: Sequence[str] = ()) -> str:
    """The command that follows the advice, with placeholders in capitals.

    `flags` are for reading the labels, which a command that is given the run does not need.
    """
    command = (_COMMANDS_FOR_EMBEDDINGS if embeddings else _COMMANDS)[advice.action]
    return command if "RUN" in command else " ".join([command, *flags])


def _is_still_rising(curve: Sequence[CurvePoint]) -> bool:
    """Whether the last doubling of the labels gained enough, and left room to gain as much."""
    if len(curve) < 2:
        return False
    before, now = curve[-2].accuracy, curve[-1].accuracy
    return min(now - before, 1 - now) >= _WORTHWHILE_GAIN


def _is_like_guessing(recall: Mapping[str, Estimate]) -> bool:
    """Whether the recalls might add up to one, as those of any rule that ignores the image do."""
    margin = math.hypot(*(each.accuracy - each.low for each in recall.values()))
    return len(recall) > 1 and sum(each.accuracy for each in recall.values()) - margin <= 1


def _how_many_are_right(estimate: Estimate) -> str:
    """A sentence in lower case. Just under 100%, a wide interval gives its low end instead."""
    if math.isclose(estimate.accuracy, 1, abs_tol=1e-6):
        return "all of the images that were checked got the right class."
    if round(100 * estimate.accuracy) == 100 and estimate.low < _NEARLY_ALL:
        return f"at least {int(100 * estimate.low)} in 100 images probably get the right class."
    return f"about {_in_so_many(estimate.accuracy)} images get the right class."


def _in_so_many(share: float) -> str:
    """As in "93 in 100", out of as many as it takes to show that some are missed."""
    total = 100
    while share < 1 and round(share * total) == total:
        total *= 10
    return f"{round(share * total):,} in {total:,}"
