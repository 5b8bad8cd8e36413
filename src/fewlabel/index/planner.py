"""The one planner: from a run's facts and measured rates to its sizes and counts.

It reads no clock, no file and no label. The time goes first to reading enough images, then to
larger images, and last to adapting the backbone and to more images and views.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fewlabel.data.images.survey import Survey, cached_side
from fewlabel.index.whitening import VIEWED_IMAGES
from fewlabel.recipes.recipe import Recipe
from fewlabel.recipes.sizes import SMALLEST_BATCH, choose_batch_size
from fewlabel.runtime.budget import Length
from fewlabel.storage.plan import ReadingPlan, TuningPlan

FEWEST_IMAGES = 64  # are read, each with a view, however short the budget
# The images that a size must leave time for. Backbones recognise objects far worse below about
# two thirds of the size that they know, and gain little above it.
_ENOUGH_IMAGES, _ENOUGH_BELOW_KNEE, _KNEE = 4000, 500, 0.7
_UNTIMED_IMAGES = 2000  # are read after a stated number of steps, or as many as those saw
_TRIAL_PIXELS = 16 * 64**2
_MOST_VIEWS = 12_000
FIRST_VIEWS, _MOST_INDEXED = 1500, 12_000  # for the first index, that adapting starts from
# Patterns are sought where an image has enough pixels, and enough patches, to hold a small thing.
_PATTERN_IMAGES, _PATTERNS_SHARE = (64, 256, 1024, 4096), 0.15
_LEAST_PATTERN_EDGE, _LEAST_PATTERN_PATCHES = 96, 64
_MOST_NUMBERS = 130_000_000  # of the images' layers, and again of the views': 520 MB each

# Shares of the time. Random weights are worth nothing until they are trained.
_ADAPTING_SHARE, _FROM_SCRATCH_SHARE = 0.5, 0.8
_PREPARING_SHARE = 0.25  # of the time for tuning, to decode its images and make any first index
LABELS_SHARE, TEST_SHARE = 0.5, 0.25  # the most of the budget for reading each
_LEAST_ADAPTING = 6000  # images to see, or else all of the recipe's epochs
_LEAST_ADAPTING_SIZE = 84
_ADAPTED_COST = 1.3  # of reading with an adapted backbone, whose frozen last blocks run too
_READINGS = 3  # of each image, that adapting leaves time for: itself, a view, and its patches
_FLOAT_COST = 1.5  # of reading a test image, which is not done in 8-bit integers

# Compiling takes about a minute, which a run of 20 minutes regains if it becomes 5% faster.
_COMPILING_PAYS_SECONDS, _COMPILING_PAYS_STEPS = 1200, 10_000

# Seconds of the later steps on a machine of slowness one.
_SAVING_SECONDS, _WHITENING_SECONDS, _LABEL_STEP_SECONDS = 1.0, 1.0, 1.0
_SECONDS_A_READING, _SECONDS_A_PAIR, _SECONDS_A_SCORE = 3e-4, 3e-8, 1e-5
_LEAST_REPORT_SECONDS, REPORT_SECONDS, _REPORT_SHARE = 3.0, 12.0, 0.03


@dataclass(frozen=True)
class Afterwards:
    """What a command does once it has its index. The budget must leave time for that."""

    labels: int = 0
    classes: int = 0
    test_images: int = 0
    report: bool = False


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The facts of a run. A size is the side of a square of as many pixels; the smallest first."""

    length: Length
    survey: Survey
    images: int
    sizes: Sequence[int]
    from_scratch: bool
    must_tune: bool  # whether the user asked for it. Otherwise it is done where it pays.
    gpu_bytes: int = 0
    processes: int = 1
    # The rest is for a run that goes on to read the images.
    width: int = 0  # of an image's layers
    patch_size: int = 0  # of the first backbone, if it gives its patches
    most_views: int = 1  # of each image
    afterwards: Afterwards = Afterwards()


@dataclass(frozen=True)
class Rates:
    """What was measured. The seconds are for one image, and grow with its pixels."""

    seconds_left: float = math.inf
    reading: float = 0.0  # for each pixel
    tuning: float = 0.0  # for each pixel
    slowness: float = 1.0  # of the CPU


@dataclass(frozen=True)
class Plan:
    work: Workload
    recipe: Recipe
    tuning: TuningPlan | None  # None if no step is taken
    reading: ReadingPlan | None  # None in `pretrain`
    tuning_ends: float | None = None  # on the monotonic clock, if there is a budget
    is_resumed: bool = False

    @property
    def compiles(self) -> bool:
        """Whether the tuning is long enough to repay torch.compile."""
        if self.work.length.timed:
            return self.work.length.budget.seconds >= _COMPILING_PAYS_SECONDS
        return bool(self.tuning and self.tuning.steps >= _COMPILING_PAYS_STEPS)

    def with_counts(self, images: int, views: int, **others: int) -> "Plan":
        """The plan that reads exactly so many."""
        assert self.reading
        counts = {"image_count": images, "view_count": views, "seconds": None}
        return replace(self, reading=self.reading.model_copy(update=counts | others))


class _Allowance(NamedTuple):
    """What a tuning may take."""

    seconds: float
    sizes: Sequence[int]  # to choose among
    reading_size: int | None = None  # if the images are not read at the size that is chosen


def plan_tuning(work: Workload, recipe: Recipe, rates: Rates) -> TuningPlan | None:
    """None if the run takes no steps, or if reading more images is a better use of its time."""
    if not work.length.trains:
        return None
    if not work.length.timed:
        return untimed_tuning(work, recipe)
    seconds, sizes, reading_size = _time_for_tuning(work, rates)
    for size in reversed(sizes):  # the largest at which enough images can be seen
        reading = (
            _seconds_each(work, rates, reading_size or size)
            * recipe.method_settings.starts_from_index
        )
        each = work.survey.decode_seconds + reading
        count = min(
            trainable(work.images, recipe),
            max(int(_PREPARING_SHARE * seconds / each), SMALLEST_BATCH),
        )
        preparing, most = (
            count * each + min(count, FIRST_VIEWS) * reading,
            recipe.max_epochs * count,
        )
        to_see = min(max(0, seconds - preparing) / (rates.tuning * size**2), most)
        if to_see >= min(recipe.enough_images, most):
            break
    if not work.must_tune and (to_see < min(_LEAST_ADAPTING, most) or count < FEWEST_IMAGES):
        return None
    batch_size = _batch_size(work, recipe, size, count, to_see)
    steps = max(1, min(int(to_see / batch_size), recipe.max_epochs * (count // batch_size)))
    return _tuning_plan(work, recipe, size, count, batch_size, steps)


def untimed_tuning(work: Workload, recipe: Recipe) -> TuningPlan:
    """For a stated number of steps or epochs. No timing counts, so a seed repeats the run."""
    size, length = work.sizes[-1 if work.gpu_bytes else 0], work.length
    count = trainable(work.images, recipe)
    batch_size = _batch_size(work, recipe, size, count, math.inf)
    steps = length.steps or (length.epochs or 0) * (count // batch_size)
    return _tuning_plan(work, recipe, size, count, batch_size, steps)


def plan_reading(work: Workload, rates: Rates, tuning: TuningPlan | None) -> ReadingPlan:
    """With a budget, its counts are upper limits. Its size is that of a square."""
    most = max(FEWEST_IMAGES, _MOST_NUMBERS // work.width)
    count, layout = min(work.images, most), FEWEST_IMAGES if work.patch_size else 0
    if tuning and not work.length.timed:
        count = min(count, max(_UNTIMED_IMAGES, tuning.steps * tuning.batch_size))
        size, views = learnt_size(work, tuning.image_size), min(count, VIEWED_IMAGES)
        patterns = _pattern_images(work, size, affordable=count)
        return ReadingPlan(
            image_size=size,
            image_count=count,
            view_count=views,
            layout_images=layout,
            pattern_images=patterns,
        )
    views = min(work.most_views * count, _MOST_VIEWS, most)
    if tuning:
        allowed = _time_for_tuning(work, rates)
        seconds, size = (
            rates.seconds_left - allowed.seconds,
            allowed.reading_size or tuning.image_size,
        )
    else:
        seconds = rates.seconds_left
        size = _reading_size(work, rates, seconds, adapted=False)
    # One process finds the patterns, while the others wait.
    affordable = _PATTERNS_SHARE * seconds / _seconds_each(work, rates, size) / work.processes
    return ReadingPlan(
        image_size=size,
        image_count=count,
        view_count=views,
        layout_images=layout,
        pattern_images=_pattern_images(work, size, affordable),
        seconds=seconds,
    )


def trial_batch_size(work: Workload, recipe: Recipe) -> int:
    """For timing a step at the smallest size: large enough to be efficient, and no larger."""
    usual = _batch_size(work, recipe, work.sizes[0], work.images, math.inf)
    if work.gpu_bytes or recipe.batch_size:
        return usual
    return min(usual, max(SMALLEST_BATCH, _TRIAL_PIXELS // work.sizes[0] ** 2))


def learnt_size(work: Workload, tuning_size: int) -> int:
    """The size to use a tuned encoder at. Pretrained weights gain from one size up."""
    larger = [] if work.from_scratch else [size for size in work.sizes if size > tuning_size]
    return min(larger, default=tuning_size)


def seconds_for_tuning(work: Workload, rates: Rates) -> float:
    return _time_for_tuning(work, rates).seconds


def seconds_after_reading(
    work: Workload, images: int, views: int, seconds_each: float, slowness: float
) -> float:
    """The time that must be left once so many are read, at the present pace."""
    later, budget = work.afterwards, work.length.budget.seconds
    unread_labels = later.labels * (1 - images / work.images)
    reading = min(unread_labels * seconds_each, LABELS_SHARE * budget)
    reading += min(later.test_images * _FLOAT_COST * seconds_each, TEST_SHARE * budget)
    computing = _SAVING_SECONDS + _WHITENING_SECONDS + _SECONDS_A_PAIR * images**2
    computing += _SECONDS_A_READING * (min(images, VIEWED_IMAGES) + views)
    if later.labels:
        computing += _LABEL_STEP_SECONDS + _SECONDS_A_SCORE * later.classes * images
    report = max(_LEAST_REPORT_SECONDS * slowness, report_seconds(budget)) if later.report else 0
    return reading + slowness * computing + report


def least_seconds(work: Workload, rates: Rates) -> float:
    """What the rest of the command takes, however short its budget."""
    count, each = min(work.images, FEWEST_IMAGES), _seconds_each(work, rates, work.sizes[0])
    return 2 * count * each + seconds_after_reading(work, count, count, each, rates.slowness)


def report_seconds(budget_seconds: float) -> float:
    return min(REPORT_SECONDS, _REPORT_SHARE * budget_seconds)


def _time_for_tuning(work: Workload, rates: Rates) -> _Allowance:
    if not work.width:  # nothing is read afterwards but any images to measure the result on
        later = work.afterwards
        each = 2 * _FLOAT_COST * _seconds_each(work, rates, learnt_size(work, work.sizes[0]))
        measuring = min((later.labels + later.test_images) * each, TEST_SHARE * rates.seconds_left)
        return _Allowance(
            rates.seconds_left - measuring - _SAVING_SECONDS * rates.slowness, work.sizes
        )
    if not work.must_tune:
        return _spare_time(work, rates)
    share = _FROM_SCRATCH_SHARE if work.from_scratch else _ADAPTING_SHARE
    size = _reading_size(work, rates, (1 - share) * rates.seconds_left, adapted=True)
    size = work.sizes[0] if work.from_scratch else size
    each, views = _ADAPTED_COST * _seconds_each(work, rates, size), work.most_views * work.images
    after = seconds_after_reading(work, min(work.images, _ENOUGH_IMAGES), 0, each, rates.slowness)
    left = rates.seconds_left - after
    seconds = max(share * left, left - (work.images + min(views, _MOST_VIEWS)) * each, 0)
    if work.from_scratch:
        return _Allowance(seconds, work.sizes)
    size = _reading_size(work, rates, rates.seconds_left - seconds, adapted=True)
    return _Allowance(seconds, [each for each in work.sizes if each <= size][-2:], size)


def _spare_time(work: Workload, rates: Rates) -> _Allowance:
    """For adapting that nobody asked for. Pixels gain more, so it never costs the images any."""
    size = _reading_size(work, rates, rates.seconds_left, adapted=False)
    count, each = _enough_images(work, size), _ADAPTED_COST * _seconds_each(work, rates, size)
    left = rates.seconds_left - seconds_after_reading(work, count, count, each, rates.slowness)
    after_enough, after_all = left - 2 * count * each, left - _READINGS * work.images * each
    seconds = max(min(_ADAPTING_SHARE * left, after_enough), after_all, 0)
    # What is learnt at half the size holds at the full one, and takes a quarter of the time.
    least = max(size / 2, min(size, _LEAST_ADAPTING_SIZE))
    return _Allowance(seconds, [min(each for each in work.sizes if each >= least)], size)


def _enough_images(work: Workload, size: int) -> int:
    is_below_knee = size <= _KNEE * work.sizes[-1]
    return min(work.images, _ENOUGH_BELOW_KNEE if is_below_knee else _ENOUGH_IMAGES)


def _reading_size(work: Workload, rates: Rates, seconds: float, *, adapted: bool) -> int:
    """The largest size that leaves time for enough images, each with a view; or the smallest."""
    for size in reversed(work.sizes):
        count = _enough_images(work, size)
        each = _seconds_each(work, rates, size) * (_ADAPTED_COST if adapted else 1)
        after = seconds_after_reading(work, count, count, each, rates.slowness)
        if 2 * count * each + after <= seconds:
            break
    return size


def _pattern_images(work: Workload, size: int, affordable: float) -> int:
    has_patches = work.patch_size and (size // work.patch_size) ** 2 >= _LEAST_PATTERN_PATCHES
    if not has_patches or work.survey.long_edge < _LEAST_PATTERN_EDGE:
        return 0
    if work.images <= min(2 * affordable, _PATTERN_IMAGES[-1]):  # a rare fault needs every image
        return work.images
    count = max(
        (each for each in _PATTERN_IMAGES if each <= affordable), default=_PATTERN_IMAGES[0]
    )
    return min(count, work.images)


def _seconds_each(work: Workload, rates: Rates, size: int) -> float:
    return work.survey.decode_seconds + rates.reading * size**2


def _batch_size(work: Workload, recipe: Recipe, size: int, count: int, to_see: float) -> int:
    chosen = recipe.batch_size or choose_batch_size(
        gpu_bytes=work.gpu_bytes, image_size=size, image_count=count, images_to_see=to_see
    )
    return max(2, min(chosen, count))


def trainable(images: int, recipe: Recipe) -> int:
    is_limited = recipe.method_settings.starts_from_index
    return min(images, _MOST_INDEXED) if is_limited else images


def _tuning_plan(
    work: Workload, recipe: Recipe, size: int, count: int, batch_size: int, steps: int
) -> TuningPlan:
    if recipe.method_settings.starts_from_index or not work.survey.is_quick(count):
        count = min(count, max(steps, 1) * batch_size)  # the rest would never be seen
    return TuningPlan(
        image_size=size,
        cached_side=cached_side(size, work.survey.short_edge),
        image_count=count,
        batch_size=batch_size,
        steps=steps,
    )
