"""From rows of the decoded images to a batch of views on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fewlabel.augment.views import ViewSpec, make_views
from fewlabel.data.cache import DecodedImages
from fewlabel.hardware import send
from fewlabel.methods.base import Batch
from fewlabel.models.preprocessing import Preprocessing, to_unit_range


@dataclass(frozen=True)
class BatchMaker:
    images: DecodedImages
    preprocessing: Preprocessing
    device: torch.device

    def make(
        self,
        rows: NDArray[np.int64],
        specs: Sequence[ViewSpec],
        generator: torch.Generator,
        progress: float = 0.0,
    ) -> Batch:
        def another(spec: ViewSpec) -> Batch:
            drawn = torch.randint(len(self.images), (len(rows),), generator=generator)
            return self.make(drawn.numpy(), [spec], generator, progress)

        pixels, shapes, labels = self.images.batch(rows)
        views = make_views(to_unit_range(pixels, self.device), shapes, specs, generator)
        normalised = [self.preprocessing.normalise(view) for view in views]
        return Batch(normalised, send(labels, self.device), generator, progress, another)
