"""Several frozen encoders and what was learnt on their layers, as one encoder."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from fewlabel.models.architectures import SavedArchitecture
from fewlabel.models.encoder import Architecture, Encoder, PixelMaskedEncoder
from fewlabel.models.remixed import RemixedSpec
from fewlabel.models.representation import Representation, RepresentationSpec
from fewlabel.models.spectrum import SpectrumSpec

MemberSpec = Annotated[SavedArchitecture | RemixedSpec | SpectrumSpec, Field(discriminator="kind")]


class JoinedSpec(Architecture):
    kind: Literal["joined"] = "joined"
    members: tuple[MemberSpec, ...]
    representation: RepresentationSpec

    def build(self) -> "Joined":
        members = [(spec, spec.build()) for spec in self.members]
        return Joined(members, Representation(self.representation))


class Joined(PixelMaskedEncoder):
    """The first member is the run's start, which stands in wherever a plain network is needed."""

    def __init__(
        self, members: Sequence[tuple[Architecture, Encoder]], representation: Representation
    ) -> None:
        super().__init__()
        specs, self._encoders = [spec for spec, _ in members], [each for _, each in members]
        self.encoders, self.representation = nn.ModuleList(self._encoders), representation
        self.spec = JoinedSpec(
            members=cast(tuple[MemberSpec, ...], tuple(specs)), representation=representation.spec
        )
        first = self._encoders[0]
        self.width, self.channels = sum(representation.widths), first.channels
        self.patch_size = math.lcm(*(each.patch_size for each in self._encoders))
        self.finetuning_rate = first.finetuning_rate
        self.finetuning_layer_decay = first.finetuning_layer_decay

    def features(self, images: Tensor) -> Tensor:
        return self.representation(torch.cat([each.pooled(images) for each in self._encoders], 1))

    @property
    def members(self) -> list[tuple[Architecture, Encoder]]:
        return list(zip(self.spec.members, self._encoders, strict=True))

    def from_stored(self, stored: Tensor) -> Tensor:
        return self.representation(stored.to(self.representation.whitening.centre.device)).cpu()

    @property
    def voting_widths(self) -> list[int]:
        return self.representation.widths

    def stages(self) -> list[list[nn.Parameter]]:
        """The other members count as the first's stem, and the heads as its last block."""
        first, *others = self._encoders
        stages = first.stages() or [[]]
        stages[0] += [weight for each in others for weight in each.parameters()]
        stages[-1] += self.representation.parameters()
        return stages

    def heat_layers(self) -> list[nn.Module]:
        return self._encoders[0].heat_layers()

    def sum_by_cell(self, values: Tensor) -> Tensor | None:
        return self._encoders[0].sum_by_cell(values)

    def in_int8(self, pictures: Tensor) -> "Joined | None":
        if not (first := self._encoders[0].in_int8(pictures)):
            return None
        others = [(spec, each.in_int8(pictures) or each) for spec, each in self.members[1:]]
        return Joined([(self.spec.members[0], first), *others], self.representation)

    def at_fixed_size(self, image_size: int) -> "Joined":
        fixed = [(spec, each.at_fixed_size(image_size)) for spec, each in self.members]
        return Joined(fixed, self.representation).eval()

    def drop_paths(self, rate: float) -> None:
        self._encoders[0].drop_paths(rate)

    def checkpoint_activations(self) -> None:
        for each in self._encoders:
            each.checkpoint_activations()

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        super().require_size(size, option=option)
        for each in self._encoders:
            each.require_size(size, option=option)
