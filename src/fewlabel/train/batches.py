"""From rows of the training images to a batch of views on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewlabel.augment.views import Draw, ViewSpec, draw_views
from fewlabel.data.images.source import DecodedImages, ImageSource
from fewlabel.losses.numerics import full_precision
from fewlabel.methods.batch import Batch, View
from fewlabel.models.preprocessing import Preprocessing, to_unit_range
from fewlabel.runtime.hardware import send, spare_bytes
from fewlabel.runtime.passes import Compute, Passes
from fewlabel.runtime.process_group import SINGLE_PROCESS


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

        renderers = self._drawn(rows, specs, generator)
        views = [
            View(spec.count, torch.arange(len(rows)), render, passes.run if passes else _whole)
            for spec, render in zip(specs, renderers, strict=True)
        ]
        return Batch(
            views,
            send(torch.from_numpy(rows), self.device),
            send(torch.from_numpy(self.images.labels[rows]), self.device),
            generator,
            progress,
            another,
            passes.processes if passes else SINGLE_PROCESS,
        )

    def _drawn(
        self, rows: NDArray[np.int64], specs: Sequence[ViewSpec], generator: torch.Generator
    ) -> list[Callable[[Tensor], Tensor]]:
        are_colours = self.preprocessing.bands.are_colours

        @lru_cache(maxsize=1)  # with a single part, all the views share one copy
        def load(places: tuple[int, ...]) -> tuple[Tensor, Tensor]:
            pixels, shapes = self._read(rows[list(places)])
            shapes = self.preprocessing.as_seen(shapes)
            return to_unit_range(pixels, self.device), torch.from_numpy(shapes)

        def render(draw: Draw, places: Tensor) -> Tensor:
            images, shapes = load(tuple(places.tolist()))
            with full_precision(images):
                views = draw.render(images, shapes, places, are_colours=are_colours)
            return self.preprocessing.normalise(views)

        return [partial(render, draw) for draw in draw_views(specs, len(rows), generator)]

    def _read(self, rows: NDArray[np.int64]) -> tuple[Tensor, NDArray[np.int64]]:
        images = self.images
        if not isinstance(images, DecodedImages) or self._resident is None:
            pixels, shapes = images.read(rows)
            return torch.from_numpy(pixels), shapes
        chosen = self._resident.index_select(0, send(torch.from_numpy(rows), self.device))
        return chosen.view(getattr(torch, images.pixels.dtype.name)), images.shapes[rows]

    @cached_property
    def _resident(self) -> Tensor | None:
        """All the pixels on the device, if they fit. As bytes, since few kernels take uint16."""
        assert isinstance(self.images, DecodedImages)
        pixels = self.images.pixels.view(np.uint8)
        if pixels.nbytes > spare_bytes(self.device):
            return None
        held = torch.empty(pixels.shape, dtype=torch.uint8, device=self.device)
        for start in range(0, len(pixels), 256):
            held[start : start + 256] = torch.tensor(pixels[start : start + 256])
        return held


def _whole(count: int, compute: Compute) -> Tensor:
    return compute(slice(count))
