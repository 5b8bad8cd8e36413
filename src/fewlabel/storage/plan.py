"""A plan: every size, count and share of the budget that a run's stages keep to."""

import math
import time
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from fewlabel.models.encoder import Layer
from fewlabel.recipes.recipe import Recipe
from fewlabel.runtime.budget import Length
from fewlabel.runtime.config import Settings


class TuningPlan(Settings):
    image_size: int
    cached_side: int
    image_count: int  # how many of the images are decoded and learnt from
    batch_size: int
    steps: int


class LastBlockPlan(Settings):
    # run.json spells `layer` as "tap".
    model_config = ConfigDict(
        alias_generator=lambda name: "tap" if name == "layer" else name, populate_by_name=True
    )

    layer: Layer
    image_size: int
    image_count: int
    views: int  # of each image
    steps: int


class JoiningPlan(Settings):
    """Reading several layers of several encoders, and learning a representation on them."""

    image_size: int
    image_count: int  # that are read as they are
    viewed_count: int  # the first of those, that are also read in augmented views
    views: int
    steps: int  # of each head
    seconds: float  # for the reading
    # With time to spare, a copy of the start is tuned first, and joins the others.
    tuning: TuningPlan | None = None
    tuning_recipe: dict[str, Any] | None = None


@dataclass(frozen=True)
class Slot:
    """A stage's time. It `ends` on the monotonic clock, but lasts `least` to `most` seconds."""

    ends: float = math.inf
    least: float = 0.0
    most: float = math.inf

    def deadline(self) -> float:
        """When the stage must end, if it starts now."""
        now = time.monotonic()
        return now + min(max(self.ends - now, self.least), self.most)


@dataclass(frozen=True)
class Quota:
    """How many images to embed, and the time for it."""

    count: int = 0
    slot: Slot = Slot()


@dataclass(frozen=True)
class Plan:
    length: Length
    start_size: int  # that the frozen start is scored at
    label_count: int
    recipe: Recipe
    tuning: TuningPlan | None  # None where a stage is given no time
    last_block: LastBlockPlan | None
    compiles: bool  # whether the tuning is long enough to repay torch.compile
    learning: Slot  # for whichever of the stages has time
    unlabelled: dict[int, Quota]  # for the classifier, by the size of the encoder that is kept
    learning_curve: bool
    test_kept: Slot
    test_other: Slot
    joining: JoiningPlan | None = None
