"""An encoder with no weights, for images of many bands: plain statistics of each band."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.models.encoder import Architecture, PixelMaskedEncoder


class SpectrumSpec(Architecture):
    kind: Literal["spectrum"] = "spectrum"
    channels: PositiveInt

    def build(self) -> "Spectrum":
        return Spectrum(self.channels)


class Spectrum(PixelMaskedEncoder):
    """Networks that learnt from photos mostly ignore absolute levels, which a spectrum is about."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels, self.width = channels, 3 * channels

    def features(self, images: Tensor) -> Tensor:
        """Each band's mean, its deviation, and how much it changes from pixel to pixel."""
        mean = images.mean(dim=(2, 3), keepdim=True)
        changes = images[..., 1:, 1:] - images[..., :-1, :-1]
        spreads = [
            (each.square().mean(dim=(2, 3)) + 1e-8).sqrt() for each in (images - mean, changes)
        ]
        return torch.cat([mean.flatten(1), *spreads], dim=1)

    def stages(self) -> list[list[nn.Parameter]]:
        return []
