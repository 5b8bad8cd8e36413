"""The stand-in for an encoder in a model that was fitted on the user's own embeddings."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.models.encoder import Architecture, Encoder


class IdentitySpec(Architecture):
    kind: Literal["embeddings"] = "embeddings"
    width: PositiveInt
    columns: tuple[str, ...] | None = None  # if they came from a frame

    def build(self) -> "Identity":
        return Identity(self.width)


class Identity(Encoder):
    """Its inputs are embeddings, as images of one pixel [B, D, 1, 1]."""

    patch_size = 1
    takes_embeddings = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = self.width = width

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        return images.flatten(1)

    def mask_grid(self, image_size: int) -> int:
        return 1

    def stages(self) -> list[list[nn.Parameter]]:
        return []
