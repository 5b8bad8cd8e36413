"""Masked Siamese Networks (Assran et al. 2022, arXiv 2204.07141).

Masked anchor views must predict the prototypes that a moving-average network assigns to an
unmasked view of the same image. Its settings default to those of the published ViT-S/16.

Departures: each image gets its own mask, where the authors share one across the batch; and a
convnet, which cannot drop patches, has the masked pixels set to the mean colour.
"""

import copy
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fewlabel.augment.masks import kept_count, random_keep
from fewlabel.augment.views import ViewSpec
from fewlabel.config import AreaRange, Fraction
from fewlabel.errors import InputError
from fewlabel.hardware import send
from fewlabel.losses.msn import msn_loss, target_probabilities
from fewlabel.methods.base import Loss, Method, MethodSettings, Setup
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head
from fewlabel.schedules import linear


class MSNSettings(MethodSettings):
    mask_ratio: Fraction = 0.15
    random_views: NonNegativeInt = 1
    focal_views: NonNegativeInt = 10
    focal_size: PositiveInt | None = None  # 96/224 of the image, in whole patches
    focal_area: AreaRange = (0.05, 0.3)
    head: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2048, 2048, 256)
    prototypes: Annotated[int, Field(ge=2)] = 1024
    temperature: PositiveFloat = 0.1
    target_temperature: PositiveFloat = 0.025
    sinkhorn_iterations: NonNegativeInt = 3
    me_max_weight: NonNegativeFloat = 1.0
    target_momentum: Fraction = 0.996
    final_target_momentum: Fraction = 1.0
    final_encoder: Literal["target", "anchor"] = "target"

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return MSN(self, encoder, setup)


class MSN(Method):
    no_weight_decay = ("prototypes",)

    def __init__(self, settings: MSNSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings = settings
        self.cells = encoder.mask_cells(setup.image_size)
        self.views = _views(settings, encoder, setup)
        self.encoder = encoder
        self.head = mlp_head((encoder.width, *settings.head), activation=nn.GELU)
        bound = settings.head[-1] ** -0.5
        self.prototypes = nn.Parameter(
            torch.empty(settings.prototypes, settings.head[-1]).uniform_(-bound, bound)
        )
        # The average of a frozen weight is that weight, so both networks share one copy.
        shared = {id(weight): weight for weight in encoder.parameters() if not weight.requires_grad}
        self.target_encoder = copy.deepcopy(encoder, shared).requires_grad_(False)
        self.target_head = copy.deepcopy(self.head).requires_grad_(False)

    def loss(self, views: Sequence[Tensor], generator: torch.Generator) -> Loss:
        settings = self.settings
        target_view, *anchor_views = views
        with torch.no_grad():
            targets = target_probabilities(
                self.target_head(self.target_encoder(target_view)),
                self.prototypes,
                temperature=settings.target_temperature,
                sinkhorn_iterations=settings.sinkhorn_iterations,
            )
        features = []
        if settings.random_views:
            full = anchor_views.pop(0)
            keep = random_keep(len(full), self.cells, settings.mask_ratio, generator)
            features.append(self.encoder(full, send(keep, full.device)))
        features += [self.encoder(focal) for focal in anchor_views]
        anchors = self.head(torch.cat(features))
        terms = msn_loss(anchors, targets, self.prototypes, temperature=settings.temperature)
        return Loss(terms.cross_entropy + settings.me_max_weight * terms.me_max, dict(vars(terms)))

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        settings = self.settings
        momentum = linear(settings.target_momentum, settings.final_target_momentum, progress)
        anchor = [*self.encoder.parameters(), *self.head.parameters()]
        target = [*self.target_encoder.parameters(), *self.target_head.parameters()]
        moving = [index for index, weight in enumerate(anchor) if weight.requires_grad]
        torch._foreach_lerp_([target[i] for i in moving], [anchor[i] for i in moving], 1 - momentum)

    def learnt_encoder(self) -> Encoder:
        return self.target_encoder if self.settings.final_encoder == "target" else self.encoder

    def describe(self) -> str:
        settings = self.settings
        return f"{settings.prototypes:,} prototypes, {settings.mask_ratio:.0%} masked"


def _views(settings: MSNSettings, encoder: Encoder, setup: Setup) -> list[ViewSpec]:
    """The target view, then the randomly masked anchors, then the focal ones."""
    size, patch_size = setup.image_size, encoder.patch_size
    views = [ViewSpec(size, setup.augmentation)]
    if settings.random_views:
        cells = encoder.mask_cells(size)
        if not kept_count(cells, settings.mask_ratio):
            raise InputError(
                f"msn.mask_ratio={settings.mask_ratio} leaves none of the {cells} patches of a "
                f"{size} px image. Lower it, or use a larger image size."
            )
        views.append(ViewSpec(size, setup.augmentation, settings.random_views))
    if settings.focal_views:
        focal_size = settings.focal_size or max(1, round(size * 96 / 224 / patch_size)) * patch_size
        encoder.require_size(focal_size, option="msn.focal_size")
        focal = setup.augmentation.model_copy(update={"crop_area": settings.focal_area})
        views.append(ViewSpec(focal_size, focal, settings.focal_views))
    if len(views) == 1:
        raise InputError("MSN needs an anchor view. Raise msn.random_views or msn.focal_views.")
    return views
