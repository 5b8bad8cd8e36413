"""What the rest of fewlabel needs from a backbone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fewlabel.errors import InputError


def _call(block: nn.Module, inputs: Tensor, **options: bool) -> Tensor:
    return block(inputs, **options)


@cache
def _compiled_call() -> Callable[..., Tensor]:
    # One variant for each size of view, with and without gradient, frozen or not, last or not.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return torch.compile(_call, dynamic=False)


class Encoder(nn.Module, ABC):
    """Maps normalised images [B, C, H, W] to features [B, D]."""

    width: int
    channels: int
    patch_size: int  # image sizes are multiples of this; 1 for a convnet
    _recomputes = _compiles = False

    @abstractmethod
    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """Encode, seeing only the cells `keep` [B, n] (row-major) of the mask grid, if given."""

    @abstractmethod
    def mask_grid(self, image_size: int) -> int:
        """How many cells the mask grid of a square image has along a side."""

    @abstractmethod
    def stages(self) -> list[list[nn.Parameter]]:
        """Parameters from the input on: the stem, then each block."""

    def checkpoint_activations(self) -> None:
        """Keep only each block's input for the backward pass, and compute the rest again."""
        self._recomputes = True

    def compile_blocks(self) -> None:
        """Use torch.compile in training. Blocks of one shape share their compiled code."""
        self._compiles = True

    def _run(self, block: nn.Module, inputs: Tensor, **options: Any) -> Tensor:
        call: Callable[..., Tensor]
        call = _compiled_call() if self._compiles and self.training else _call
        if self._recomputes and torch.is_grad_enabled():
            return checkpoint(call, block, inputs, use_reentrant=False, **options)
        return call(block, inputs, **options)

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        """Refuse an image size that this encoder cannot take."""
        patch = self.patch_size
        if size < patch or size % patch:
            below = max(size // patch, 1) * patch
            raise InputError(
                f"{option} is {size}, but this encoder needs a multiple of its patch size, "
                f"{patch}. Use {below} or {below + patch}."
            )

    def freeze(self, fraction: float) -> None:
        """Stop training the stem and this share of the blocks; 0 trains everything.

        A stem for other channels than three goes on learning: no public weights were made for it.
        """
        if fraction:
            stages = self.stages()
            for stage in stages[self.channels != 3 : 1 + round(fraction * (len(stages) - 1))]:
                for parameter in stage:
                    parameter.requires_grad_(False)

    def freeze_before_last_block(self) -> None:
        stages = self.stages()
        # Some of timm's models list their final norm as a stage of its own.
        last = max(depth for depth, stage in enumerate(stages) if any(p.ndim > 1 for p in stage))
        for stage in stages[:last]:
            for parameter in stage:
                parameter.requires_grad_(False)


class PixelMaskedEncoder(Encoder):
    """A backbone that cannot drop patches: masked cells take the mean colour instead."""

    patch_size = 1
    _GRID = 8

    @abstractmethod
    def features(self, images: Tensor) -> Tensor: ...

    def mask_grid(self, image_size: int) -> int:
        return self._GRID

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        if keep is not None:
            visible = images.new_zeros(len(images), self._GRID**2).scatter_(1, keep, 1.0)
            grid = visible.view(-1, 1, self._GRID, self._GRID)
            images = images * nn.functional.interpolate(grid, size=images.shape[-2:])
        return self.features(images.contiguous(memory_format=torch.channels_last))
