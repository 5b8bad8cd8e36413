"""From rows of the training images to a batch of views on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewlabel.augment.views import Draw, ViewSpec, draw_views
from fewlabel.data.source import ImageSource
from fewlabel.distributed.passes import Compute, Passes
from fewlabel.distributed.team import ALONE
from fewlabel.hardware import send
from fewlabel.losses.numerics import full_precision
from fewlabel.methods.batch import Batch, View
from fewlabel.models.preprocessing import Preprocessing, to_unit_range


@dataclass(frozen=True)
class BatchMaker:
    images: ImageSource
    preprocessing: Preprocessing
    device: torch.device

    def make(
        self,
        rows: NDArray[np.int64],
        specs: Sequence[ViewSpec],
        generator: torch.Generator,
        progress: float = 0.0,
        passes: Passes | None = None,  # without, each pass is whole and on this process
    ) -> Batch:
        def another(spec: ViewSpec) -> Batch:
            drawn = torch.randint(len(self.images), (len(rows),), generator=generator)
            return self.make(drawn.numpy(), [spec], generator, progress, passes)

        @lru_cache(maxsize=1)  # with a single part, all the views share one copy
        def load(places: tuple[int, ...]) -> tuple[Tensor, Tensor]:
            pixels, shapes = self.images.read(rows[list(places)])
            return to_unit_range(torch.from_numpy(pixels), self.device), torch.from_numpy(shapes)

        def render(draws: list[Draw], places: Tensor) -> Tensor:
            images, shapes = load(tuple(places.tolist()))
            with full_precision(images):
                views = [draw.render(images, shapes, places) for draw in draws]
            return self.preprocessing.normalise(views[0] if len(views) == 1 else torch.cat(views))

        run = passes.run if passes else _whole
        views = [
            View(len(draws), torch.arange(len(rows)), partial(render, draws), run)
            for draws in draw_views(specs, len(rows), generator)
        ]
        labels = send(torch.from_numpy(self.images.labels[rows]), self.device)
        return Batch(views, labels, generator, progress, another, passes.team if passes else ALONE)


def _whole(count: int, compute: Compute) -> Tensor:
    return compute(slice(count))
