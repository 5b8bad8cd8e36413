"""Turning a budget into an image size, a batch, a sample of the images and a count of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fewlabel.data.images.survey import Survey, cached_side
from fewlabel.recipes.recipe import Recipe
from fewlabel.recipes.sizes import choose_batch_size
from fewlabel.runtime.budget import Length
from fewlabel.runtime.config import Settings
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import duration

_DECODING_SHARE = 0.25  # of the time for training, at most
_LONGER = 4  # the multiple of the budget that the user is told about


class Plan(Settings):
    image_size: int
    cached_side: int
    image_count: int  # how many of the images are decoded and learnt from
    batch_size: int
    steps: int


@dataclass
class Planner:
    recipe: Recipe
    sizes: Sequence[int]  # to choose from, smallest first
    available_images: int
    survey: Survey
    hardware: Hardware
    time_step: Callable[[int, int], float]  # seconds a step, given image size and batch size
    time_after: Callable[[int], float]  # seconds to keep back for scoring, given image size
    _seconds_per_image: dict[int, float] = field(default_factory=dict)

    def plan(self, length: Length) -> Plan:
        if not length.timed:
            return self._by_count(length)
        size = self.sizes[0]
        # A larger size is timed too once it is chosen, since cost is not quite its square.
        while size not in self._seconds_per_image:
            batch_size = self._batch_size(size, self.available_images, to_see=0)
            self._seconds_per_image[size] = self.time_step(size, batch_size) / batch_size
            size = self._within(length.budget.left()).image_size
        plan = self._within(length.budget.left())
        if plan.batch_size > batch_size:  # larger batches are more efficient
            seconds = self.time_step(plan.image_size, plan.batch_size)
            self._seconds_per_image[plan.image_size] = seconds / plan.batch_size
        return self._within(length.budget.left(), sizes=[plan.image_size])

    def outlook(self, plan: Plan, length: Length) -> str:
        """What a longer budget would buy, after `plan` was made for this one."""
        budget = length.budget
        longer = self._within(budget.left() + (_LONGER - 1) * budget.seconds)
        seen, more = (each.steps * each.batch_size for each in (plan, longer))
        if more <= seen and longer.image_size == plan.image_size:
            return (
                f"A longer budget would buy nothing: {self.recipe.max_epochs} passes over the "
                "images (max_epochs) fit in this one."
            )
        return (
            f"A budget of {duration(_LONGER * budget.seconds)} would train on {more:,} images at "
            f"{longer.image_size} px; this one covers {seen:,} at {plan.image_size} px."
        )

    def _by_count(self, length: Length) -> Plan:
        """A plan that owes nothing to timings, so that a seed repeats it."""
        size = self.sizes[-1 if self.hardware.device.type == "cuda" else 0]
        count = self.available_images
        batch_size = self._batch_size(size, count, to_see=float("inf"))
        steps = length.steps or (length.epochs or 0) * (count // batch_size)
        return self._finish(size, count, batch_size, steps)

    def _within(self, seconds: float, sizes: Sequence[int] = ()) -> Plan:
        """The largest size at which enough images can be seen, or else the smallest."""
        enough = min(self.recipe.enough_images, self.recipe.max_epochs * self.available_images)
        for size in reversed(sizes or self.sizes):
            time = max(0.0, seconds - self.time_after(size))
            affordable = int(_DECODING_SHARE * time / self.survey.decode_seconds)
            count = min(self.available_images, max(affordable, 16))
            timed = min(self._seconds_per_image, key=lambda other: abs(other - size))
            cost = self._seconds_per_image[timed] * (size / timed) ** 2
            to_see = (time - count * self.survey.decode_seconds) / cost
            if to_see >= enough:
                break
        to_see = min(to_see, self.recipe.max_epochs * count)
        batch_size = self._batch_size(size, count, to_see=to_see)
        steps = min(int(to_see / batch_size), self.recipe.max_epochs * (count // batch_size))
        return self._finish(size, count, batch_size, max(1, steps))

    def _finish(self, size: int, count: int, batch_size: int, steps: int) -> Plan:
        if not self.survey.is_quick(count):
            count = min(count, max(steps, 1) * batch_size)  # the rest would never be seen
        return Plan(
            image_size=size,
            cached_side=cached_side(size, self.survey.short_edge),
            image_count=count,
            batch_size=batch_size,
            steps=steps,
        )

    def _batch_size(self, size: int, count: int, *, to_see: float) -> int:
        chosen = self.recipe.batch_size or choose_batch_size(
            self.hardware, image_size=size, image_count=count, images_to_see=to_see
        )
        return max(2, min(chosen, count))
