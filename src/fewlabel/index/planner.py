"""The one planner: from a run's facts and timings to its plan. It reads no clock and no file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fewlabel.classify.self_training import enough_unlabelled
from fewlabel.data.images.survey import Survey, cached_side
from fewlabel.features.views import FEWEST_IMAGES
from fewlabel.models.encoder import Layer
from fewlabel.recipes.recipe import Recipe
from fewlabel.recipes.sizes import SMALLEST_BATCH, choose_batch_size, last_block_batch_size
from fewlabel.runtime.budget import Budget, Length
from fewlabel.storage.plan import LastBlockPlan, Plan, Quota, Slot, TuningPlan

# The most of the budget that each part may take.
_LABELS_SHARE = 0.25  # one encoder's pass over the labelled images, in a run that learns
_FROZEN_LABELS_SHARE = 0.7  # the same when nothing is learnt
STAGE_SHARE = 0.15  # each of: a last block's steps, the unlabelled images, the classifier
TEST_SHARE = 0.25
_OTHER_TEST_SHARE = 0.06  # testing the encoder that is not kept
_OVERTIME_SHARE = 0.04  # that the test of the kept encoder may add to the budget
_REPORT_SHARE = 0.03
_CHECKING_SHARE = 0.1  # looking for unreadable images, in a run that learns nothing
_TIMING_SHARE = 0.003  # timing one size of step
_DECODING_SHARE = 0.25  # of the time for tuning

# Seconds that are not worth measuring.
REPORT_SECONDS, _SAVING_SECONDS, _SELF_TRAINING_SECONDS = 12.0, 2.0, 6.0
_OTHER_TEST_SECONDS = 60.0  # when there is no budget
_TIMING_SECONDS, _BLOCK_STEP_SECONDS = 5.0, 0.02
# Compiling takes about a minute, so a run of 20 needs only a twentieth in return.
_COMPILING_PAYS_SECONDS, _COMPILING_PAYS_STEPS = 1200, 10_000

MOST_UNLABELLED = 20_000
_LABELS_BEFORE_SHRINKING = 20  # a class; beyond this, short time drops labels rather than pixels
_BLOCK_STEPS = 600
_BLOCK_FEWEST_IMAGES = 1000  # that a size must leave time for, in two views each
_BLOCK_ENOUGH_IMAGES = 8000  # beyond these, better features gain more than more images do
_MOST_VIEWS, _MOST_VIEWS_IN_ALL = 8, 120_000  # the latter take 370 MB with a ViT-S
# Doubling the images is worth 7% of the retrieval score; doubling the speed, 2%.
_IMAGES_POWER, _SPEED_POWER = 0.1, 0.03


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The facts of a run. Sizes are in pixels, smallest first."""

    length: Length
    survey: Survey
    images: int
    sizes: Sequence[int]  # to learn at
    learnt_sizes: Mapping[int, int]  # that a model is used at, by the size that it learnt at
    start_sizes: Sequence[int]  # to score the frozen start at
    layers: Sequence[Layer] = ()  # that a last block could read
    gpu_bytes: int = 0
    processes: int = 1
    labels: int = 0
    classes: int = 0
    test_images: int = 0
    unlabelled: int = 0  # that the classifier may use; none in `pretrain`
    unlabelled_at_hand: int = 0  # whose features exist: an earlier fit's, or the user's own
    report: bool = False
    # What the labels have shown of the start.
    tuning_sizes: Sequence[int] = ()  # those of `sizes` at which it still tells the classes apart
    layer_scores: Mapping[tuple[int, Layer], float | None] = field(default_factory=dict)  # by size


@dataclass(frozen=True)
class Timings:
    """Seconds, as measured. Those for one image are by its size."""

    spent: float = 0.0  # of the budget, so far
    encode: Mapping[int, float] = field(default_factory=dict)  # for one image
    tune: Mapping[int, float] = field(default_factory=dict)  # for one image
    cross_validate: float = 0.0
    test_slowdown: float = 1.0  # a test is read in floats, where `encode` may be in integers


def make_plan(
    work: Workload,
    recipe: Recipe,
    timings: Timings,
    saved: TuningPlan | LastBlockPlan | None = None,  # a resumed run learns as it set out to
) -> Plan:
    budget, (start_size, label_count) = work.length.budget, plan_start(work, timings)
    work, learning = replace(work, labels=label_count), saved
    if learning is None and work.length.trains:
        plan_learning = _plan_last_block if recipe.learns == "last-block" else _plan_tuning
        learning = plan_learning(work, recipe, timings)
    slot, sizes, images_seen = Slot(), [start_size], 0
    if learning:
        sizes.append(work.learnt_sizes.get(learning.image_size, learning.image_size))
        after = _seconds_after(work, timings, sizes[-1])
        if isinstance(learning, TuningPlan):
            images_seen, slot = learning.steps * learning.batch_size, Slot(budget.at(1) - after)
        else:
            batch_size = last_block_batch_size(recipe.batch_size, learning.image_count)
            epochs = (work.length.epochs or 0) * (learning.image_count // batch_size)
            images_seen = (epochs or learning.steps) * batch_size
            if not saved:
                slot = Slot(budget.at(1) - after - learning.steps * block_step_seconds(work))
    other = _other_test_seconds(budget)
    return Plan(
        length=work.length,
        start_size=start_size,
        label_count=label_count,
        recipe=recipe,
        tuning=learning if isinstance(learning, TuningPlan) else None,
        last_block=learning if isinstance(learning, LastBlockPlan) else None,
        compiles=budget.seconds >= _COMPILING_PAYS_SECONDS
        if budget.limited
        else bool(learning and learning.steps >= _COMPILING_PAYS_STEPS),
        learning=slot,
        unlabelled={size: _plan_unlabelled(work, timings, size, images_seen) for size in sizes},
        learning_curve=2 * timings.cross_validate < 1 + STAGE_SHARE * budget.seconds,
        test_kept=Slot(
            budget.at(1 + _OVERTIME_SHARE) - (other if learning else 0),
            least=_OVERTIME_SHARE * budget.seconds,  # even if learning ended late
        ),
        test_other=Slot(
            budget.at(1) - seconds_for_report(work) if budget.limited else 0, least=other
        ),
    )


def plan_start(work: Workload, timings: Timings) -> tuple[int, int]:
    """The size to score the frozen start at, and how many of the labels to use."""
    budget, sizes = work.length.budget, work.start_sizes
    if not (budget.limited and work.labels):
        return sizes[-1], work.labels
    seconds = budget.seconds * (_LABELS_SHARE if work.length.trains else _FROZEN_LABELS_SHARE)
    needed = min(work.labels, _LABELS_BEFORE_SHRINKING * work.classes)
    affordable = {size: int(seconds / embed_seconds(work, timings, size)) for size in sizes}
    size = max((size for size in sizes if affordable[size] >= needed), default=sizes[0])
    return size, max(needed, min(work.labels, affordable[size]))


def sizes_to_try(work: Workload, timings: Timings) -> list[int]:
    """The sizes at which a last block would have the time to read enough images."""
    smallest, *larger = work.sizes if work.length.timed else work.sizes[:1]
    first = min(work.layers, key=lambda layer: layer.depth)
    wanted = 2 * min(work.images, _BLOCK_FEWEST_IMAGES)
    return [smallest, *(s for s in larger if _affordable_views(work, timings, s, first) >= wanted)]


def with_longer_budget(work: Workload, recipe: Recipe, timings: Timings, factor: int) -> TuningPlan:
    """The tuning that `factor` times the budget would buy."""
    spent = timings.spent - (factor - 1) * work.length.budget.seconds
    return _plan_tuning(work, recipe, replace(timings, spent=spent))


def untimed_tuning(work: Workload, recipe: Recipe) -> TuningPlan:
    """The sizes that a tuning has when its length is a count of steps, whatever the count."""
    return _plan_tuning(
        replace(work, length=replace(work.length, steps=work.images)), recipe, Timings()
    )


def report_seconds(budget: Budget) -> float:
    return min(REPORT_SECONDS, _REPORT_SHARE * budget.seconds)


def checking_seconds(budget: Budget) -> float:
    return _CHECKING_SHARE * budget.seconds


def timing_seconds(budget: Budget) -> float:
    return min(_TIMING_SECONDS, _TIMING_SHARE * budget.seconds)


def _plan_tuning(work: Workload, recipe: Recipe, timings: Timings) -> TuningPlan:
    """With a budget, the largest size at which enough images can be seen, or else the smallest."""
    sizes, length, decode = work.tuning_sizes or work.sizes, work.length, work.survey.decode_seconds

    def batch_size_for(size: int, count: int, to_see: float) -> int:
        chosen = recipe.batch_size or choose_batch_size(
            gpu_bytes=work.gpu_bytes, image_size=size, image_count=count, images_to_see=to_see
        )
        return max(2, min(chosen, count))

    if length.timed:
        for size in reversed(sizes):
            seconds = max(0.0, _seconds_to_learn(work, timings, size))
            count = min(work.images, max(int(_DECODING_SHARE * seconds / decode), SMALLEST_BATCH))
            to_see = (seconds - count * decode) / at_size(timings.tune, size)
            if to_see >= min(recipe.enough_images, recipe.max_epochs * work.images):
                break
        to_see = min(to_see, recipe.max_epochs * count)
        batch_size = batch_size_for(size, count, to_see)
        steps = max(1, min(int(to_see / batch_size), recipe.max_epochs * (count // batch_size)))
    else:  # no timing counts here, so that a seed repeats the run
        size, count = sizes[-1 if work.gpu_bytes else 0], work.images
        batch_size = batch_size_for(size, count, math.inf)
        steps = length.steps or (length.epochs or 0) * (count // batch_size)
    if not work.survey.is_quick(count):
        count = min(count, max(steps, 1) * batch_size)  # the rest would never be seen
    return TuningPlan(
        image_size=size,
        cached_side=cached_side(size, work.survey.short_edge),
        image_count=count,
        batch_size=batch_size,
        steps=steps,
    )


def _plan_last_block(work: Workload, recipe: Recipe, timings: Timings) -> LastBlockPlan:
    """Weigh each size's and layer's retrieval score against the images it leaves time for."""

    def worth(choice: tuple[int, Layer]) -> float:
        (size, layer), score = choice, work.layer_scores[choice]
        if score is None:  # with no evidence, stay near what the weights know
            score = 0 if layer.mean else size
        images = max(_affordable_views(work, timings, size, layer) // 2, 1)
        share = min(1, images / min(work.images, _BLOCK_ENOUGH_IMAGES))
        return score * share**_IMAGES_POWER / _view_seconds(work, timings, *choice) ** _SPEED_POWER

    size, layer = max(work.layer_scores, key=worth)
    affordable = _affordable_views(work, timings, size, layer)
    count = min(work.images, max(affordable // 2, FEWEST_IMAGES))
    views = min(max(affordable // count, 2), _MOST_VIEWS)
    return LastBlockPlan(
        layer=layer, image_size=size, image_count=count, views=views, steps=_block_steps(work)
    )


def block_step_seconds(work: Workload) -> float:
    """Among several processes, so small a step is mostly waiting for their exchanges."""
    return _BLOCK_STEP_SECONDS * (3 if work.processes > 1 else 1)


def _block_steps(work: Workload) -> int:
    affordable = STAGE_SHARE * work.length.budget.seconds / block_step_seconds(work)
    return work.length.steps or max(1, int(min(_BLOCK_STEPS, affordable)))


def _affordable_views(work: Workload, timings: Timings, size: int, layer: Layer) -> int:
    seconds = _seconds_to_learn(work, timings, size) - _block_steps(work) * block_step_seconds(work)
    return int(min(seconds / _view_seconds(work, timings, size, layer), _MOST_VIEWS_IN_ALL))


def _view_seconds(work: Workload, timings: Timings, size: int, layer: Layer) -> float:
    whole = embed_seconds(work, timings, size) if work.length.timed else 1.0
    return whole * layer.depth / max(each.depth for each in work.layers)


def _plan_unlabelled(work: Workload, timings: Timings, size: int, images_seen: int) -> Quota:
    """The unlabelled images for a classifier on an encoder of this size."""
    budget = work.length.budget
    if not work.unlabelled:
        return Quota()
    if not budget.limited:  # no more than learning saw, so that a short trial stays short
        cheaper = min(1.0, (work.learnt_sizes[work.sizes[0]] / size) ** 2)
        return Quota(min(work.unlabelled, int(images_seen * cheaper)))
    if not images_seen:  # a refit takes as many as before, which are in the store
        count = min(work.unlabelled, work.unlabelled_at_hand)
        if not count or enough_unlabelled(count, labels=work.labels, classes=work.classes):
            return Quota(count, Slot(most=STAGE_SHARE * budget.seconds))
    seconds = _unlabelled_seconds(work, timings, size)
    ends = budget.at(1) - _test_seconds(work, timings, size) - timings.cross_validate
    return Quota(work.unlabelled if seconds else 0, Slot(ends, least=seconds / 3, most=seconds))


def _seconds_to_learn(work: Workload, timings: Timings, size: int) -> float:
    after = _seconds_after(work, timings, work.learnt_sizes[size])
    return work.length.budget.seconds - timings.spent - after


def _seconds_after(work: Workload, timings: Timings, size: int) -> float:
    """What learning must leave for the later stages, if its model is used at this size."""
    budget = work.length.budget
    if not (budget.limited and work.labels):
        return _SAVING_SECONDS
    labels = work.labels * embed_seconds(work, timings, size) + timings.cross_validate
    unlabelled = _unlabelled_seconds(work, timings, size)
    classifier = 2 * timings.cross_validate + (_SELF_TRAINING_SECONDS if unlabelled else 0)
    classifier = min(classifier, STAGE_SHARE * budget.seconds)
    rest = _test_seconds(work, timings, size) + seconds_for_report(work)
    return _SAVING_SECONDS + labels + unlabelled + classifier + rest


def _unlabelled_seconds(work: Workload, timings: Timings, size: int) -> float:
    """Zero if its share of the budget covers too few images to help."""
    share, each = STAGE_SHARE * work.length.budget.seconds, embed_seconds(work, timings, size)
    count = min(work.unlabelled, int(share / each))
    if not enough_unlabelled(count, labels=work.labels, classes=work.classes):
        return 0.0
    return min(2 * count * each + 1, share)  # twice what is expected, so a slow moment cuts nothing


def _test_seconds(work: Workload, timings: Timings, size: int) -> float:
    if not work.test_images:
        return 0.0
    budget, each = work.length.budget, timings.test_slowdown * embed_seconds(work, timings, size)
    kept = work.test_images * each
    return min(kept + _other_test_seconds(budget), TEST_SHARE * budget.seconds)


def _other_test_seconds(budget: Budget) -> float:
    return _OTHER_TEST_SHARE * budget.seconds if budget.limited else _OTHER_TEST_SECONDS


def seconds_for_report(work: Workload) -> float:
    return report_seconds(work.length.budget) if work.report else 0.0


def embed_seconds(work: Workload, timings: Timings, size: int) -> float:
    return work.survey.decode_seconds + at_size(timings.encode, size)


def at_size(seconds: Mapping[int, float], size: int) -> float:
    """The timing of the nearest size that has one, scaled by the number of pixels."""
    nearest = min(seconds, key=lambda timed: abs(timed - size))
    return seconds[nearest] * (size / nearest) ** 2
