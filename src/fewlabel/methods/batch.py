"""What a method sees of a batch. It is always the whole batch, however the work is split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewlabel.augment.views import ViewSpec
from fewlabel.runtime.passes import Compute
from fewlabel.runtime.process_group import SINGLE_PROCESS, ProcessGroup


@dataclass(frozen=True)
class View:
    """`count` views of each of B images, view-major. Their pixels exist only while in use."""

    count: int
    images: Tensor  # [B] places in the batch
    render: Callable[[Tensor], Tensor]  # from n places to normalised pixels [count * n, C, H, W]
    run: Callable[[int, Compute], Tensor]

    def __len__(self) -> int:
        return self.count * len(self.images)

    def through(self, network: Callable[..., Tensor], *extras: Tensor) -> Tensor:
        """`network(pixels, *extras)` [count * B, ...], where `extras` have a row for each view.

        The network may be called on any part of the rows, and more than once, so it must treat
        each row by itself (batch norm aside) and change no state.
        """

        def compute(part: slice) -> Tensor:
            own = (e.unflatten(0, (self.count, -1))[:, part].flatten(0, 1) for e in extras)
            return network(self.render(self.images[part]), *own).unflatten(0, (self.count, -1))

        return self.run(len(self.images), compute).flatten(0, 1)

    def only(self, rows: Tensor) -> "View":
        return replace(self, images=self.images[rows])

    def joined(self, other: "View") -> "View":
        """These views, then the `other` ones of the same images and size, for a single pass."""
        return replace(
            self,
            count=self.count + other.count,
            render=lambda images: torch.cat([self.render(images), other.render(images)]),
        )


@dataclass(frozen=True)
class Batch:
    views: Sequence[View]  # one for each of the method's specs
    rows: Tensor  # [B] the images' places in the collection
    labels: Tensor  # [B] class numbers, negative if unknown; see MethodSettings.uses_labels
    generator: torch.Generator  # on the CPU, and the same on every process
    progress: float  # from 0 to 1 over the schedules
    another: Callable[[ViewSpec], "Batch"]  # B other images, drawn at random
    processes: ProcessGroup = SINGLE_PROCESS  # for a method that shares out work of its own
