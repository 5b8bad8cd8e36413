"""A public encoder beside its copy that was adapted to a collection, as one encoder.

The layers come from the adapted copy, and the output from the frozen one. So where the public
weights know the images already, the labels can fall back on them.
"""

from typing import Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from fewlabel.models.architectures import SavedArchitecture
from fewlabel.models.encoder import Architecture, Encoder, Layer, PixelMaskedEncoder
from fewlabel.models.int8 import quantised_blocks
from fewlabel.models.vit import ViT

_ADAPTED_OUTPUT = Layer(depth=0, mean=False)


class AdaptedSpec(Architecture):
    kind: Literal["adapted"] = "adapted"
    adapted: SavedArchitecture
    frozen: SavedArchitecture
    # A ViT's first blocks that adapting left alone. They run once, and `frozen` lacks them.
    shared_blocks: NonNegativeInt = 0

    def build(self) -> "Adapted":
        return Adapted(self, self.adapted.build(), self.frozen.build())


def beside_frozen(
    spec: Architecture, adapted: Encoder, frozen: Encoder
) -> tuple[AdaptedSpec, "Adapted"]:
    """Both encoders have the architecture `spec`."""
    frozen_spec, shared = spec, 0
    if isinstance(frozen, ViT):
        shared = min(max(_equal_stages(adapted, frozen) - 1, 0), frozen.spec.depth - 1)
        frozen_spec = frozen.spec.model_copy(update={"depth": frozen.spec.depth - shared})
        frozen = frozen.with_blocks(nn.ModuleList([*frozen.blocks][shared:]))
        frozen.spec = frozen_spec
    described = AdaptedSpec.model_validate(
        {"adapted": spec, "frozen": frozen_spec, "shared_blocks": shared}
    )
    return described, Adapted(described, adapted, frozen)


def _equal_stages(one: Encoder, other: Encoder) -> int:
    """How many stages, from the stem on, have the same weights in both."""
    stages = list(zip(one.stages(), other.stages(), strict=True))
    for count, (ours, theirs) in enumerate(stages):
        if not all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(ours, theirs, strict=True)):
            return count
    return len(stages)


class Adapted(PixelMaskedEncoder):
    def __init__(self, spec: AdaptedSpec, adapted: Encoder, frozen: Encoder) -> None:
        super().__init__()
        self.spec, self.adapted, self.frozen = spec, adapted, frozen
        self.gives_patches = adapted.gives_patches
        self.width, self.channels, self.patch_size = (
            frozen.width,
            frozen.channels,
            frozen.patch_size,
        )

    def features(self, images: Tensor) -> Tensor:
        return self.forward_intermediates(images)[0]

    @property
    def layers(self) -> list[Layer]:
        return [*self.adapted.layers, _ADAPTED_OUTPUT]

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        if shared := self.spec.shared_blocks:
            assert isinstance(self.adapted, ViT) and isinstance(self.frozen, ViT)
            tokens = self.adapted.block_outputs(images)
            output, (own, layers) = self.frozen.output(tokens[shared]), self.adapted.pool(tokens)
        else:
            output, (own, layers) = self.frozen(images), self.adapted.forward_intermediates(images)
        return output, layers | {_ADAPTED_OUTPUT: own}

    def patches(self, images: Tensor) -> Tensor:
        return self.adapted.patches(images)

    def stages(self) -> list[list[nn.Parameter]]:
        stem, *blocks = self.adapted.stages()
        return [[*stem, *self.frozen.parameters()], *blocks]

    def in_int8(self, pictures: Tensor) -> "Adapted | None":
        if not (isinstance(self.adapted, ViT) and isinstance(self.frozen, ViT)):
            return None
        shared = self.spec.shared_blocks
        tokens = self.adapted.block_outputs(pictures)[shared]
        blocks = quantised_blocks(
            self.frozen.blocks, tokens if shared else self.frozen.embed(pictures)
        )
        return Adapted(self.spec, self.adapted.in_int8(pictures), self.frozen.with_blocks(blocks))

    def at_fixed_size(self, height: int, width: int | None = None) -> "Adapted":
        fixed = (each.at_fixed_size(height, width) for each in (self.adapted, self.frozen))
        return Adapted(self.spec, *fixed).eval()

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        self.adapted.require_size(size, option=option)
