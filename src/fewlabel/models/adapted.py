"""A copy of a public encoder that was adapted to a collection, at the small size that suits it.

It stands beside the frozen encoders, and replaces none of them. So it cannot make them forget.
"""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.models.architectures import SavedArchitecture
from fewlabel.models.encoder import Architecture, Encoder, PixelMaskedEncoder
from fewlabel.models.preprocessing import resized


class AdaptedSpec(Architecture):
    kind: Literal["adapted"] = "adapted"
    encoder: SavedArchitecture
    image_size: PositiveInt  # of a square, for the network alone
    shape: tuple[PositiveInt, PositiveInt]  # the height and width at which it sees an image here

    def build(self) -> "Adapted":
        return Adapted(self, self.encoder.build())


class Adapted(PixelMaskedEncoder):
    """Its input is the square that the frozen encoders take."""

    def __init__(self, spec: AdaptedSpec, network: Encoder) -> None:
        super().__init__()
        self.spec, self.network = spec, network
        self.width, self.channels = network.width, network.channels
        self.patch_size = network.patch_size

    def features(self, images: Tensor) -> Tensor:
        return self.network(resized(images, *self.spec.shape))

    def stages(self) -> list[list[nn.Parameter]]:
        return self.network.stages()

    def checkpoint_activations(self) -> None:
        self.network.checkpoint_activations()

    def in_int8(self, pictures: Tensor) -> "Adapted":
        return Adapted(self.spec, self.network.in_int8(pictures) or self.network)

    def at_fixed_size(self, height: int, width: int | None = None) -> "Adapted":
        return Adapted(self.spec, self.network.at_fixed_size(*self.spec.shape)).eval()
