"""The encoder that `fit` makes from one class: it compares an image with patches of normal ones.

As in AnomalyDINO, a patch is as novel as it is far from the nearest that is remembered.
B images, N patches of D numbers, K remembered patches.
"""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.losses.numerics import full_precision, unit
from fewlabel.models.encoder import LAST_PATCHES, Architecture, Encoder, PixelMaskedEncoder
from fewlabel.models.joined import Ensemble, EnsembleSpec, Member, in_rows
from fewlabel.models.patterns import in_best_patches

# Other light or another background moves all the patches. This much of their mean is taken off.
_SHARED_PART = 0.5
_BLOCK = 2048  # remembered patches that are compared at once


class ComparingSpec(Architecture):
    kind: Literal["comparing"] = "comparing"
    ensemble: EnsembleSpec
    image_size: PositiveInt  # that the patches were taken at
    width: PositiveInt
    memory: tuple[NonNegativeInt, NonNegativeInt]  # K and D; no K if there are no patches

    def build(self) -> "Comparing":
        return Comparing(self.ensemble.build(), torch.zeros(self.memory), self)


class Comparing(PixelMaskedEncoder):
    """Gives each member's output, of length one, and then how novel the most novel patches are."""

    def __init__(self, ensemble: Ensemble, memory: Tensor, spec: ComparingSpec) -> None:
        super().__init__()
        self.ensemble, self.memory, self.spec = ensemble, nn.Buffer(memory), spec
        self.pattern_count = min(1, len(memory))
        self.width = spec.width
        self.channels, self.patch_size = ensemble.channels, ensemble.patch_size

    @classmethod
    def of(cls, ensemble: Ensemble, patches: list[Tensor], size: int, width: int) -> "Comparing":
        memory = torch.cat(patches or [torch.zeros(0, 0)])
        shape = len(memory), memory.shape[1]
        spec = ComparingSpec(ensemble=ensemble.spec, image_size=size, width=width, memory=shape)
        return cls(ensemble, memory, spec)

    def features(self, images: Tensor) -> Tensor:
        return self.with_patterns(images)[0]

    def with_patterns(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        outputs, patches = outputs_and_patches(self.ensemble, images)
        if not self.pattern_count:
            return outputs, None
        found = novelty(distances(patches, self.memory))
        features = torch.cat([outputs, in_best_patches(found)], dim=1)
        return features, in_rows(found, *self.shape(images.shape[-1]))

    @property
    def members(self) -> list[Member]:
        return list(zip(self.spec.ensemble.members, self.ensemble.networks, strict=True))

    def stages(self) -> list[list[nn.Parameter]]:
        return self.ensemble.stages()

    def shape(self, image_size: int) -> tuple[int, int]:
        return self.ensemble.shape(image_size)

    def heat_layers(self) -> list[nn.Module]:
        return self.ensemble.networks[0].heat_layers()

    def in_int8(self, pictures: Tensor) -> "Comparing":
        """It stays in floats, since rounding would move distances across its threshold."""
        return self

    def at_fixed_size(self, height: int, width: int | None = None) -> Encoder:
        return Comparing(self.ensemble.at_fixed_size(height), self.memory, self.spec).eval()

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        if size != self.spec.image_size:
            raise InputError(
                f"This model knows normal images only at {self.spec.image_size} px. "
                f"Leave out {option}, or fit again with it."
            )


def outputs_and_patches(ensemble: Ensemble, images: Tensor) -> tuple[Tensor, Tensor]:
    """The members' outputs side by side, and any patches [B, N, D] of the first. All are unit."""
    images, (first, *others) = ensemble._in_shape(images), ensemble.networks
    output, layers = first.forward_intermediates(images)
    outputs = torch.cat([unit(output), *(unit(each(images)) for each in others)], dim=1)
    return outputs, unit(layers.get(LAST_PATCHES, outputs[:, None, :0]))


def distances(patches: Tensor, memory: Tensor) -> Tensor:
    """The cosine distance [B, N] from each of `patches` to its nearest in `memory` [K, D]."""
    with full_precision(patches):  # like images differ by less than half precision can tell
        nearest = [(patches @ block.T).amax(dim=-1) for block in memory.split(_BLOCK)]
    return 1 - torch.stack(nearest).amax(dim=0)


def novelty(distances: Tensor) -> Tensor:
    """[B, N, 1]"""
    return (distances - _SHARED_PART * distances.mean(dim=1, keepdim=True))[..., None]
