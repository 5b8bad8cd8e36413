"""The model that `fit` makes: frozen encoders, any adapted one, and the whitening of them all."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from fewlabel.models.adapted import Adapted, AdaptedSpec
from fewlabel.models.architectures import SavedArchitecture
from fewlabel.models.encoder import PATCHES, Architecture, Encoder, PixelMaskedEncoder
from fewlabel.models.layout import Layout, LayoutSpec
from fewlabel.models.patterns import Patterns, PatternsSpec, in_best_patches
from fewlabel.models.preprocessing import resized
from fewlabel.models.remixed import RemixedSpec
from fewlabel.models.representation import Representation, RepresentationSpec, Widths
from fewlabel.models.spectrum import SpectrumSpec

Member = tuple[Architecture, Encoder]
MemberSpec = Annotated[SavedArchitecture | RemixedSpec | SpectrumSpec, Field(discriminator="kind")]


class EnsembleSpec(Architecture):
    members: tuple[MemberSpec, ...]
    aspect: PositiveFloat = 1.0  # the height over the width at which the members see an image
    # These two are found in the first member's patches.
    layout: LayoutSpec | None = None
    patterns: PatternsSpec | None = None

    def build(self) -> "Ensemble":
        members = [(spec, spec.build()) for spec in self.members]
        layout = Layout(self.layout) if self.layout else None
        return Ensemble(
            members, self.aspect, layout, Patterns(self.patterns) if self.patterns else None
        )


class Ensemble(PixelMaskedEncoder):
    """Gives each member's output and pooled layers, and then any layout and patterns, side by side.

    Its input is a square, as every encoder's is. It shrinks one edge of that to give the members
    the image in its own proportions.
    """

    def __init__(
        self,
        members: Sequence[Member],
        aspect: float = 1.0,
        layout: Layout | None = None,
        patterns: Patterns | None = None,
    ) -> None:
        super().__init__()
        self.layout, self.patterns = layout, patterns
        self.spec = EnsembleSpec.model_validate(
            {
                "members": [spec for spec, _ in members],
                "aspect": aspect,
                "layout": layout and layout.spec,
                "patterns": patterns and patterns.spec,
            }
        )
        self.networks = [encoder for _, encoder in members]
        self.encoders = nn.ModuleList(self.networks)
        self.channels = self.networks[0].channels
        self.patch_size = math.lcm(*(each.patch_size for each in self.networks))

    def shape(self, image_size: int) -> tuple[int, int]:
        return shape_in_patches(image_size, self.spec.aspect, self.patch_size)

    def features(self, images: Tensor) -> Tensor:
        return self.with_strengths(images)[0]

    def with_strengths(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also the strength [B, N, K] of any patterns in each patch."""
        images, parts = self._in_shape(images), []
        found = [encoder.forward_intermediates(images) for encoder in self.networks]
        for encoder, (output, layers) in zip(self.networks, found, strict=True):
            parts += [output.float(), *(layers[layer].float() for layer in encoder.layers)]
        if self.layout:
            parts.append(self.layout(in_rows(found[0][1][PATCHES], *images.shape[2:])))
        if not self.patterns:
            return torch.cat(parts, dim=1), None
        strengths = self.patterns(found[0][1][PATCHES])
        return torch.cat([*parts, in_best_patches(strengths)], dim=1), strengths

    def patches(self, images: Tensor) -> Tensor:
        """The first member's, [B, N, D]."""
        return self.networks[0].patches(self._in_shape(images))

    @torch.no_grad()
    def layer_widths(self, image_size: int) -> Widths:
        blank = next(self.parameters()).new_zeros(1, self.channels, *self.shape(image_size))
        found = [(each, *each.eval().forward_intermediates(blank)) for each in self.networks]
        encoders = [
            [output.shape[1], *(layers[layer].shape[1] for layer in encoder.layers)]
            for encoder, output, layers in found
        ]
        return Widths(encoders, self.layout.width if self.layout else 0)

    def _in_shape(self, images: Tensor) -> Tensor:
        return resized(images, *self.shape(images.shape[-1]))

    def seeking(self, layout: Layout | None, patterns: Patterns | None) -> "Ensemble":
        members = list(zip(self.spec.members, self.networks, strict=True))
        return Ensemble(members, self.spec.aspect, layout, patterns).eval()

    def stages(self) -> list[list[nn.Parameter]]:
        """The other members count as the first one's stem."""
        first, *others = self.networks
        stem, *blocks = first.stages() or [[]]
        return [[*stem, *(weight for each in others for weight in each.parameters())], *blocks]

    def in_int8(self, pictures: Tensor) -> "Ensemble | None":
        quick = [each.in_int8(pictures) for each in self.networks]
        if not any(quick):
            return None
        return self._with([own or each for own, each in zip(quick, self.networks, strict=True)])

    def at_fixed_size(self, height: int, width: int | None = None) -> "Ensemble":
        return self._with(
            [each.at_fixed_size(*self.shape(height)) for each in self.networks]
        ).eval()

    def checkpoint_activations(self) -> None:
        for each in self.networks:
            each.checkpoint_activations()

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        super().require_size(size, option=option)
        for each in self.networks:
            each.require_size(size, option=option)

    def _with(self, networks: Sequence[Encoder]) -> "Ensemble":
        members = list(zip(self.spec.members, networks, strict=True))
        return Ensemble(members, self.spec.aspect, self.layout, self.patterns)


def shape_in_patches(long_edge: int, aspect: float, patch_size: int) -> tuple[int, int]:
    """The height and width for an `aspect` (height over width), rounded to whole patches."""
    short = max(1, round(long_edge / max(aspect, 1 / aspect) / patch_size)) * patch_size
    return (long_edge, short) if aspect > 1 else (short, long_edge)


def in_rows(patches: Tensor, height: int, width: int) -> Tensor:
    """From the `patches` [B, N, D] of images of this shape to [B, rows, columns, D]."""
    return patches.unflatten(1, (round((patches.shape[1] * height / width) ** 0.5), -1))


class JoinedSpec(Architecture):
    kind: Literal["joined"] = "joined"
    ensemble: EnsembleSpec
    representation: RepresentationSpec
    adapted: AdaptedSpec | None = None

    def build(self) -> "Joined":
        adapted = self.adapted.build() if self.adapted else None
        return Joined(self.ensemble.build(), Representation(self.representation), adapted)


class Joined(PixelMaskedEncoder):
    """The first member is the run's backbone. Heat maps and fine-tuning work on its layers."""

    def __init__(
        self, ensemble: Ensemble, representation: Representation, adapted: Adapted | None = None
    ) -> None:
        super().__init__()
        self.ensemble, self.representation, self.adapted = ensemble, representation, adapted
        self.spec = JoinedSpec(
            ensemble=ensemble.spec,
            representation=representation.spec,
            adapted=adapted.spec if adapted else None,
        )
        self.width, self.pattern_count = sum(representation.widths), representation.spec.patterns
        self.channels, self.patch_size = ensemble.channels, ensemble.patch_size
        self.learnt_from_labels = bool(ensemble.patterns and ensemble.patterns.spec.from_labels)
        self.finetuning_rate = self._backbone.finetuning_rate
        self.finetuning_layer_decay = self._backbone.finetuning_layer_decay

    @property
    def readers(self) -> list[Ensemble | Adapted]:
        """What reads the pixels. The representation takes the features of each."""
        return [self.ensemble, self.adapted] if self.adapted else [self.ensemble]

    def features(self, images: Tensor) -> Tensor:
        return self.representation(*(each(images) for each in self.readers))

    def with_patterns(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        pooled, strengths = self.ensemble.with_strengths(images)
        features = self.representation(pooled, *(each(images) for each in self.readers[1:]))
        usual = self.representation.patterns
        if strengths is None or usual is None:
            return features, None
        return features, in_rows(usual.excess(strengths), *self.shape(images.shape[-1]))

    @property
    def members(self) -> list[Member]:
        return list(zip(self.spec.ensemble.members, self.ensemble.networks, strict=True))

    @property
    def _backbone(self) -> Encoder:
        return self.members[0][1]

    @property
    def voting_widths(self) -> list[int]:
        return self.representation.widths

    @property
    def adapted_columns(self) -> list[int]:
        return self.representation.adapted_columns

    def stages(self) -> list[list[nn.Parameter]]:
        stages = self.ensemble.stages()
        if self.adapted:  # a copy of the first member
            stages = [
                own + copied for own, copied in zip(stages, self.adapted.stages(), strict=True)
            ]
        *early, last = stages
        return [*early, [*last, *self.representation.parameters()]]

    def shape(self, image_size: int) -> tuple[int, int]:
        return self.ensemble.shape(image_size)

    def heat_layers(self) -> list[nn.Module]:
        return self._backbone.heat_layers()

    def in_int8(self, pictures: Tensor) -> "Joined | None":
        if not (quick := self.ensemble.in_int8(pictures)):
            return None
        return Joined(quick, self.representation, self.adapted and self.adapted.in_int8(pictures))

    def at_fixed_size(self, height: int, width: int | None = None) -> "Joined":
        adapted = self.adapted and self.adapted.at_fixed_size(height)
        return Joined(self.ensemble.at_fixed_size(height), self.representation, adapted).eval()

    def drop_paths(self, rate: float) -> None:
        self._backbone.drop_paths(rate)

    def checkpoint_activations(self) -> None:
        for each in self.readers:
            each.checkpoint_activations()

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        self.ensemble.require_size(size, option=option)
