"""The planner's part for a default `fit`, which joins encoders. It reads no clock and no file.

The time goes first to two readings of each image, then to larger images and more views, and what
is left to tuning a copy of the start. `timings.encode` is for all the encoders together.
"""

from collections.abc import Mapping
from dataclasses import replace

from fewlabel.features.views import FEWEST_IMAGES
from fewlabel.index import planner
from fewlabel.index.planner import Timings, Workload
from fewlabel.recipes.recipe import Recipe
from fewlabel.storage.plan import JoiningPlan, Plan, Quota, Slot

_FEWEST_FOR_A_SIZE = 150  # images that it must leave time for
_ENOUGH_IMAGES = 6000  # for views, and for a larger size to be worth more than more images are
_MOST_VIEWS, _MOST_VIEWS_IN_ALL = 7, 12_000  # augmented ones
_MOST_NUMBERS = 100_000_000  # of the plain readings, and again of the views: 400 MB each
# Doubling the images is worth 5% of the retrieval score. Between equal scores the larger size wins.
_IMAGES_POWER, _SIZE_POWER = 0.07, 0.05
_CLIMBING = 0.95  # of the best worth so far, for a yet larger size to be tried
_HEAD_STEPS, _HEADS = 300, 2
_WHITENING_SECONDS, _CLASSIFIER_SECONDS = 6.0, 8.0
_PASSES_IN_A_STEP = 4  # a step of tuning costs about this many forward passes
_LEAST_TUNING = 5000  # images to see, or else all of the recipe's epochs


def next_size(work: Workload, timings: Timings, scores: Mapping[int, float | None]) -> int | None:
    """The size to try on the labels next, given the retrieval `scores` of the smaller ones."""
    larger = [size for size in work.sizes if size not in scores]
    if not scores:
        return larger[0]
    if not (larger and work.length.timed):
        return None
    worths = [_worth(work, timings, *tried) for tried in scores.items()]
    has_time = _images(work, timings, larger[0]) >= min(work.images, _FEWEST_FOR_A_SIZE)
    return larger[0] if has_time and worths[-1] >= _CLIMBING * max(worths) else None


def plan_joining(
    work: Workload, timings: Timings, scores: Mapping[int, float | None], width: int
) -> JoiningPlan:
    """`width` is that of an image's pooled layers."""
    size = max(scores, key=lambda size: _worth(work, timings, size, scores[size]))
    most = max(FEWEST_IMAGES, _MOST_NUMBERS // width)
    count = min(max(_images(work, timings, size), FEWEST_IMAGES), work.images, most)
    viewed, views = min(count, _ENOUGH_IMAGES), 1
    if work.length.timed:
        affordable = min(_readings(work, timings, size) - count, _MOST_VIEWS_IN_ALL, most)
        views = min(max(affordable // viewed, 1), _MOST_VIEWS)
    return JoiningPlan(
        image_size=size,
        image_count=count,
        viewed_count=viewed,
        views=views,
        steps=_head_steps(work),
        seconds=(count + viewed * views) * _seconds_each(work, timings, size),
    )


def spare_for_tuning(
    work: Workload, recipe: Recipe, timings: Timings, joining: JoiningPlan
) -> Workload | None:
    """A tuning's work in the time that is left, if that is enough to be worth it."""
    if not work.length.timed:
        return None
    size = joining.image_size
    # The tuned copy is read too, which at most doubles the reading.
    ends = work.length.budget.seconds - 2 * (joining.seconds + _seconds_after(work, timings, size))
    sizes = [each for each in work.sizes if each <= size][-3:]
    seen = (ends - timings.spent) / (_PASSES_IN_A_STEP * planner.at_size(timings.encode, sizes[0]))
    if seen < min(_LEAST_TUNING, recipe.max_epochs * work.images):
        return None
    length = replace(work.length, budget=replace(work.length.budget, seconds=ends))
    return replace(work, length=length, tuning_sizes=sizes, labels=0, unlabelled=0)


def make_plan(
    work: Workload, recipe: Recipe, timings: Timings, joining: JoiningPlan, *, resumes: bool
) -> Plan:
    """The start is scored at the same size, from the same readings, so it needs no time."""
    size, budget = joining.image_size, work.length.budget
    frozen = replace(work, length=replace(work.length, steps=0), start_sizes=[size])
    plan = planner.make_plan(frozen, recipe, timings)
    label_count = planner.plan_start(replace(work, start_sizes=[size]), timings)[1]
    learning = Slot(budget.at(1) - _seconds_after(work, timings, size))
    count = work.unlabelled
    if joining.image_count < work.images:  # whichever of the images that were read have labels
        count = min(count, max(0, joining.image_count - work.labels))
    return replace(
        plan,
        length=work.length,
        label_count=label_count,
        joining=joining,
        learning=Slot() if resumes else learning,
        unlabelled={size: Quota(count, learning)},
        test_other=Slot(0),
    )


def _worth(work: Workload, timings: Timings, size: int, score: float | None) -> float:
    share = min(1, max(_images(work, timings, size), 1) / min(work.images, _ENOUGH_IMAGES))
    # With no evidence, stay near the size that the weights know.
    return (size if score is None else score) * share**_IMAGES_POWER * size**_SIZE_POWER


def _images(work: Workload, timings: Timings, size: int) -> int:
    """How many there is time to read, the first of them with a view each."""
    if not work.length.timed:
        return work.images
    readings = _readings(work, timings, size)
    return max(readings // 2, readings - _ENOUGH_IMAGES)


def _readings(work: Workload, timings: Timings, size: int) -> int:
    seconds = work.length.budget.seconds - timings.spent - _seconds_after(work, timings, size)
    return int(seconds / _seconds_each(work, timings, size))


def _seconds_each(work: Workload, timings: Timings, size: int) -> float:
    return planner.embed_seconds(work, timings, size) if timings.encode else 0.0


def _head_steps(work: Workload) -> int:
    seconds = planner.STAGE_SHARE * work.length.budget.seconds / _HEADS
    return work.length.steps or max(
        1, int(min(_HEAD_STEPS, seconds / planner.block_step_seconds(work)))
    )


def _seconds_after(work: Workload, timings: Timings, size: int) -> float:
    """What the reading must leave for the later stages."""
    seconds, each = work.length.budget.seconds, _seconds_each(work, timings, size)
    if not work.length.budget.limited:
        return 0.0
    heads = _HEADS * _head_steps(work) * planner.block_step_seconds(work)
    fitting = _WHITENING_SECONDS + _CLASSIFIER_SECONDS + timings.cross_validate
    counts = work.labels, work.test_images * timings.test_slowdown
    labels, test = (min(count * each, planner.TEST_SHARE * seconds) for count in counts)
    fitting = min(fitting, planner.STAGE_SHARE * seconds)
    return heads + fitting + labels + test + planner.seconds_for_report(work)
