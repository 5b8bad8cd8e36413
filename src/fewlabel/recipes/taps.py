"""Planning a new last block: where it reads, at what size, and from how many views."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewlabel.models.encoder import Layer

FEWEST_IMAGES = 1000  # that a size must leave time for, in two views each
_ENOUGH_IMAGES = 8000  # beyond these, better features gain more than more images do
_MOST_VIEWS, _MOST_READINGS = 8, 120_000  # the latter take 370 MB with a ViT-S
# A doubling of the images is worth 7% of separation; and one of the speed 2%, for the scoring.
_IMAGES_POWER, _SPEED_POWER = 0.1, 0.03


@dataclass(frozen=True)
class Option:
    tap: Layer
    image_size: int
    separation: float
    seconds: float  # for one view
    time: float  # for all the views

    def images(self, views: int = 2) -> int:
        return int(min(self.time / self.seconds, _MOST_READINGS) / views)


@dataclass(frozen=True)
class TapPlan:
    tap: Layer
    image_size: int
    image_count: int
    views: int
    steps: int


def taps_to_try(depth: int) -> list[Layer]:
    """The last blocks are tuned to the objects in photos. Other images do better before them."""
    middle = {max(1, round(depth * share)) for share in (1 / 2, 2 / 3, 5 / 6)}
    return [Layer(depth, mean=False), *(Layer(each, mean=True) for each in sorted(middle))]


def plan_tap(options: Sequence[Option], *, available: int, steps: int) -> TapPlan:
    """Weigh how well each option separates the classes against the images it leaves time for."""

    def worth(option: Option) -> float:
        share = min(1, max(option.images(), 1) / min(available, _ENOUGH_IMAGES))
        return option.separation * share**_IMAGES_POWER / option.seconds**_SPEED_POWER

    chosen = max(options, key=worth)
    count = min(available, max(chosen.images(), 64))
    views = min(max(chosen.images(views=1) // count, 2), _MOST_VIEWS)
    return TapPlan(chosen.tap, chosen.image_size, count, views, steps)
