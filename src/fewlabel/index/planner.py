"""Turning a budget and measured rates into sizes and counts. Nothing here reads a clock or a file.

More compute buys, in this order: enough images, larger images, adapting, more images and views,
and a larger encoder. A CPU and a GPU differ only in their rates and memory.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
_UNTIMED_SIZE = 154  # px, at which they are read then
_TRIAL_PIXELS = 16 * 64**2
_MOST_VIEWS = 12_000
FIRST_VIEWS, _MOST_INDEXED = 1500, 14_000  # for an index that a method starts from
# Patterns are sought where an image has enough pixels, and enough patches, to hold a small thing.
_PATTERN_IMAGES, _PATTERNS_SHARE = (64, 256, 1024, 4096), 0.15
_PATTERN_COST = 0.75  # beside reading an image, since only the first blocks run
_LEAST_PATTERN_EDGE, _LEAST_PATTERN_PATCHES = 96, 64
_MOST_NUMBERS = 130_000_000  # of the images' layers, and again of the views': 520 MB each

# Shares of the time. Random weights are worth nothing until they are trained.
_ADAPTING_SHARE, _FROM_SCRATCH_SHARE = 0.6, 0.8
_PREPARING_SHARE = 0.25  # of the time for tuning, to decode and read its images
LABELS_SHARE, TEST_SHARE = 0.5, 0.25  # the most of the budget for reading each
_LEAST_ADAPTING = 10_000  # images to see, or else all of the recipe's epochs
_LARGER_COST, _LARGER_SHARE = 4.0, 0.5  # of reading once the larger encoder joins; of the time
_MARGIN = 1.5  # on the time that a tuning is expected to take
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
    adapting_sizes: Sequence[int] = ()  # for a copy of public weights, which learns after that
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
    # On the monotonic clock, if there is a budget. The reading leaves time for the later steps.
    tuning_ends: float | None = None
    reading_ends: float | None = None
    grace_seconds: float = 0.0  # that a slow reading may take from adapting, to have enough images

    def reading_deadline(self, images_read: int) -> float:
        if self.reading_ends is None:
            return math.inf
        is_short = images_read < min(self.work.images, _ENOUGH_IMAGES)
        return self.reading_ends + is_short * self.grace_seconds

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


def plan_tuning(work: Workload, recipe: Recipe, rates: Rates) -> TuningPlan | None:
    """None if the run takes no steps, or if reading more images is a better use of its time."""
    if not work.length.trains:
        return None
    if not work.length.timed:
        return untimed_tuning(work, recipe)
    seconds = seconds_for_tuning(work, rates)
    for size in reversed(_tuning_sizes(work, rates)):  # the largest at which enough can be seen
        count, preparing = _images_to_tune_on(work, recipe, rates, size)
        most = recipe.max_epochs * count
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
    sizes = work.adapting_sizes[:-1] or work.adapting_sizes or work.sizes
    size, length = sizes[-1 if work.gpu_bytes else 0], work.length
    count = trainable(work.images, recipe)
    batch_size = _batch_size(work, recipe, size, count, math.inf)
    steps = length.steps or (length.epochs or 0) * (count // batch_size)
    return _tuning_plan(work, recipe, size, count, batch_size, steps)


def plan_reading(work: Workload, rates: Rates, tuning: TuningPlan | None) -> ReadingPlan:
    """With a budget, its counts are upper limits. Its size is that of a square."""
    count, layout = _most_images(work), FEWEST_IMAGES if work.patch_size else 0
    if tuning and not work.length.timed:
        count = min(count, max(_UNTIMED_IMAGES, tuning.steps * tuning.batch_size))
        size, views = tuning.image_size, min(count, VIEWED_IMAGES)
        if work.adapting_sizes:
            size = work.sizes[max(0, bisect(work.sizes, max(_UNTIMED_SIZE, 2 * size)) - 1)]
        patterns = _pattern_images(work, size, affordable=count)
        return ReadingPlan(
            image_size=size,
            image_count=count,
            view_count=views,
            layout_images=layout,
            pattern_images=patterns,
        )
    size = tuning.image_size if tuning and work.from_scratch else _reading_size(work, rates)
    seconds = rates.seconds_left - (seconds_reserved(work, rates, tuning) if tuning else 0)
    return ReadingPlan(
        image_size=size,
        image_count=count,
        view_count=min(work.most_views * count, _MOST_VIEWS, _MOST_NUMBERS // work.width),
        layout_images=layout,
        pattern_images=_affordable_patterns(work, rates, size),
        seconds=seconds,
    )


def affords_larger_encoder(work: Workload, rates: Rates) -> bool:
    """It depends on the compute alone, so that a small collection does not get a slow model."""
    seconds = 2 * _ENOUGH_IMAGES * _LARGER_COST * rates.reading * work.sizes[-1] ** 2
    return seconds <= _LARGER_SHARE * rates.seconds_left


def trial_sizes(work: Workload, recipe: Recipe) -> tuple[int, int]:
    """For timing a step: the smallest images, in a batch that is just large enough to be quick."""
    size = (work.adapting_sizes or work.sizes)[0]
    usual = _batch_size(work, recipe, size, work.images, math.inf)
    if work.gpu_bytes or recipe.batch_size:
        return size, usual
    return size, min(usual, max(SMALLEST_BATCH, _TRIAL_PIXELS // size**2))


def learnt_size(work: Workload, tuning_size: int) -> int:
    """The size to use a tuned encoder at. Pretrained weights gain from one size up."""
    sizes = [] if work.from_scratch else work.adapting_sizes or work.sizes
    return min((size for size in sizes if size > tuning_size), default=tuning_size)


def seconds_for_tuning(work: Workload, rates: Rates) -> float:
    """The most time that tuning may take, including the decoding and reading of its images."""
    if not work.width:  # nothing is read afterwards but any images to measure the result on
        later = work.afterwards
        each = 2 * _FLOAT_COST * _seconds_each(work, rates, learnt_size(work, work.sizes[0]))
        measuring = min((later.labels + later.test_images) * each, TEST_SHARE * rates.seconds_left)
        return rates.seconds_left - measuring - _SAVING_SECONDS * rates.slowness
    size, count = _reading_size(work, rates), min(work.images, _ENOUGH_IMAGES)
    size = work.sizes[0] if work.from_scratch else size
    each = _seconds_each(work, rates, size)
    left = rates.seconds_left - seconds_after_reading(work, count, count, each, rates.slowness)
    patterns = _affordable_patterns(work, rates, size) * _PATTERN_COST
    after_enough, after_all = (left - (2 * n + patterns) * each for n in (count, work.images))
    share = (_FROM_SCRATCH_SHARE if work.from_scratch else _ADAPTING_SHARE) * left
    # Adapting that nobody asked for gets only spare time, since the first images gain more.
    return max(share if work.must_tune else min(share, after_enough), after_all, 0)


def seconds_reserved(work: Workload, rates: Rates, tuning: TuningPlan) -> float:
    """The time that the reading must leave for tuning. It is less if the epochs run out first."""
    seconds = tuning.steps * tuning.batch_size * rates.tuning * tuning.image_size**2
    each = _seconds_each(work, rates, learnt_size(work, tuning.image_size))
    seconds += _most_images(work) * (work.survey.decode_seconds + each)
    return min(seconds_for_tuning(work, rates), _MARGIN * seconds)


def seconds_after_tuning(work: Workload, rates: Rates, tuning: TuningPlan) -> float:
    """The time to keep for the adapted copy to read the index's images, and for the later steps."""
    each, count = _seconds_each(work, rates, _reading_size(work, rates)), _indexed(work, rates)
    reading = count * _seconds_each(work, rates, learnt_size(work, tuning.image_size))
    return reading + seconds_after_reading(work, count, 0, each, rates.slowness)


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


def _tuning_sizes(work: Workload, rates: Rates) -> Sequence[int]:
    if not work.adapting_sizes:
        return work.sizes
    # The largest is left for using the encoder at, which is one size up.
    return work.adapting_sizes[
        : max(1, bisect(work.adapting_sizes, _reading_size(work, rates)) - 1)
    ]


def _images_to_tune_on(
    work: Workload, recipe: Recipe, rates: Rates, size: int
) -> tuple[int, float]:
    """How many, and the seconds that they take apart from the steps."""
    decoding, needs_index = work.survey.decode_seconds, recipe.method_settings.starts_from_index
    reading = _seconds_each(work, rates, size) if needs_index and not work.adapting_sizes else 0
    count = int(_PREPARING_SHARE * seconds_for_tuning(work, rates) / (decoding + reading))
    count = min(trainable(work.images, recipe), max(count, SMALLEST_BATCH))
    if not work.adapting_sizes:
        return count, count * decoding + (count + min(count, FIRST_VIEWS)) * reading
    indexed = _indexed(work, rates)
    count = min(count, indexed) if needs_index else count
    return count, count * decoding + indexed * _seconds_each(work, rates, learnt_size(work, size))


def _most_images(work: Workload) -> int:
    return min(work.images, max(FEWEST_IMAGES, _MOST_NUMBERS // work.width))


def _indexed(work: Workload, rates: Rates) -> int:
    """About how many images the reading will reach, if there is adapting too."""
    seconds = rates.seconds_left - seconds_for_tuning(work, rates)
    readings = seconds / _seconds_each(work, rates, _reading_size(work, rates))
    return min(_most_images(work), int(max(FEWEST_IMAGES, readings / 2, readings - VIEWED_IMAGES)))


def _reading_size(work: Workload, rates: Rates) -> int:
    """The largest size that leaves time for enough images, each with a view; or the smallest."""
    must_share = work.must_tune and work.length.trains
    seconds = rates.seconds_left * (1 - _ADAPTING_SHARE if must_share else 1)
    for size in reversed(work.sizes):
        is_below_knee = size <= _KNEE * work.sizes[-1]
        count = min(work.images, _ENOUGH_BELOW_KNEE if is_below_knee else _ENOUGH_IMAGES)
        each = _seconds_each(work, rates, size)
        after = seconds_after_reading(work, count, count, each, rates.slowness)
        if 2 * count * each + after <= seconds:
            break
    return size


def _affordable_patterns(work: Workload, rates: Rates, size: int) -> int:
    # One process finds the patterns, while the others wait.
    each = _seconds_each(work, rates, size) * work.processes
    return _pattern_images(work, size, _PATTERNS_SHARE * rates.seconds_left / each)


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
    # An index sees the whole of each image, and half of them are larger than the median.
    edge = max(size, work.survey.long_edge) if work.adapting_sizes else work.survey.short_edge
    return TuningPlan(
        image_size=size,
        cached_side=cached_side(size, edge),
        image_count=count,
        batch_size=batch_size,
        steps=steps,
    )
