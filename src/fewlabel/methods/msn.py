"""Masked Siamese Networks (Assran et al. 2022, arXiv 2204.07141).

Masked anchor views must predict the prototypes that a moving-average network assigns to an
unmasked view of the same image. Its settings default to those of the published ViT-S/16.

Departures: each image gets its own mask, where the authors share one across the batch; and a
convnet, which cannot drop patches, has the masked pixels set to the mean colour.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fewlabel.augment.masks import block_keep, kept_count, random_keep
from fewlabel.augment.views import Sharing, ViewSpec
from fewlabel.errors import InputError
from fewlabel.losses.msn import msn_loss, target_probabilities
from fewlabel.methods.base import Loss, Method, MethodSettings, Prototypes, Setup, Widths
from fewlabel.methods.batch import Batch
from fewlabel.methods.crops import small_size
from fewlabel.methods.momentum import follow, follower
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head, random_prototypes
from fewlabel.runtime.config import AreaRange, Fraction
from fewlabel.runtime.hardware import send
from fewlabel.runtime.schedules import linear

# From a count of views and a generator, the patches [count, n] that each keeps. None keeps all.
Masker = Callable[..., Tensor] | None


class MSNSettings(MethodSettings):
    name = "msn"

    mask_ratio: Fraction = 0.15
    random_views: NonNegativeInt = 1
    focal_views: NonNegativeInt = 10
    focal_mode: Literal["crop", "block"] = "crop"
    focal_size: PositiveInt | None = None  # 96/224 of the image, in whole patches
    focal_area: AreaRange = (0.05, 0.3)
    views_share: Sharing = "nothing"
    head: Widths = (2048, 2048, 256)
    prototypes: Prototypes = 1024
    temperature: PositiveFloat = 0.1
    target_temperature: PositiveFloat = 0.025
    sinkhorn_iterations: NonNegativeInt = 3
    me_max_weight: NonNegativeFloat = 1.0
    prior_exponent: NonNegativeFloat = 0.0
    target_momentum: Fraction = 0.996
    final_target_momentum: Fraction = 1.0
    final_encoder: Literal["target", "anchor"] = "target"

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return MSN(self, encoder, setup)


class MaskedAnchors(Method):
    """MSN's anchor views and head, whatever they must predict."""

    def __init__(self, settings: MSNSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings = settings
        anchors = _anchors(settings, encoder, setup)
        self.views = [spec for spec, _ in anchors]  # any others go before these
        self.maskers = [masker for _, masker in anchors]
        self.encoder = encoder
        self.head = mlp_head((encoder.width, *settings.head), activation=nn.GELU)

    def anchor_features(self, batch: Batch) -> Tensor:
        """The encoder's outputs [V * B, D], view-major."""
        features, device = [], batch.rows.device
        for view, masker in zip(batch.views[-len(self.maskers) :], self.maskers, strict=True):
            keep = [masker(len(view), generator=batch.generator)] if masker else []
            features.append(view.through(self.encoder, *(send(each, device) for each in keep)))
        return torch.cat(features)

    def describe(self) -> str:
        settings, parts = self.settings, []
        if settings.random_views:
            parts.append(f"{settings.mask_ratio:.0%} masked")
        if settings.focal_views:
            parts.append(f"{settings.focal_views} focal views")
        return ", ".join(parts)


class MSN(MaskedAnchors):
    no_weight_decay = ("prototypes",)

    def __init__(self, settings: MSNSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__(settings, encoder, setup)
        self.prototypes = random_prototypes(settings.prototypes, settings.head[-1])
        self.views = [ViewSpec(setup.image_size, setup.augmentation), *self.views]
        self.target_encoder, self.target_head = follower(encoder), follower(self.head)

    def to_predict(self, batch: Batch) -> Tensor:
        """The vectors [B, D] whose prototypes the anchors must find."""
        return self.target_head(batch.views[0].through(self.target_encoder))

    def loss(self, batch: Batch) -> Loss:
        settings = self.settings
        with torch.no_grad():
            targets = target_probabilities(
                self.to_predict(batch),
                self.prototypes,
                temperature=settings.target_temperature,
                sinkhorn_iterations=settings.sinkhorn_iterations,
                prior_exponent=settings.prior_exponent,
            )
        features = self.anchor_features(batch)
        terms = msn_loss(
            self.head(features),
            targets,
            self.prototypes,
            temperature=settings.temperature,
            prior_exponent=settings.prior_exponent,
        )
        return Loss(
            terms.cross_entropy + settings.me_max_weight * terms.me_max,
            features[: len(targets)],
            {"cross_entropy": terms.cross_entropy, "me_max": terms.me_max, **terms.use},
        )

    def collapse_advice(self) -> str:
        settings, name = self.settings, self.settings.name
        if settings.target_temperature >= settings.temperature:
            return (
                f"The targets are not sharpened: set {name}.target_temperature below "
                f"{name}.temperature."
            )
        if not settings.me_max_weight and not settings.sinkhorn_iterations:
            return f"Nothing keeps the prototypes in use: raise {name}.me_max_weight from 0."
        return super().collapse_advice()

    def describe(self) -> str:
        return f"{self.settings.prototypes:,} prototypes, {super().describe()}"

    def after_step(self, progress: float) -> None:
        settings = self.settings
        follow(
            (self.target_encoder, self.encoder),
            (self.target_head, self.head),
            momentum=linear(settings.target_momentum, settings.final_target_momentum, progress),
        )

    def learnt_encoder(self) -> Encoder:
        return self.target_encoder if self.settings.final_encoder == "target" else self.encoder


def _anchors(
    settings: MSNSettings, encoder: Encoder, setup: Setup
) -> list[tuple[ViewSpec, Masker]]:
    """The randomly masked anchors, then the focal ones."""
    size, grid, ratio = setup.image_size, encoder.mask_grid(setup.image_size), settings.mask_ratio
    anchors: list[tuple[ViewSpec, Masker]] = []
    name = settings.name
    if settings.random_views:
        if not kept_count(grid**2, ratio):
            raise InputError(
                f"{name}.mask_ratio={ratio} leaves none of the {grid**2} patches of a "
                f"{size} px image. Lower it, or use a larger image size."
            )
        spec = ViewSpec(size, setup.augmentation, settings.random_views, settings.views_share)
        anchors.append((spec, partial(random_keep, patches=grid**2, mask_ratio=ratio)))
    if settings.focal_views:
        focal_size = small_size(settings.focal_size, encoder, setup, option=f"{name}.focal_size")
        if settings.focal_mode == "block":
            side = max(1, round(grid * focal_size / size))
            spec = ViewSpec(size, setup.augmentation, settings.focal_views, settings.views_share)
            anchors.append((spec, partial(block_keep, grid=grid, side=side)))
        elif settings.views_share != "nothing":
            raise InputError(
                f"{name}.views_share={settings.views_share} gives anchors the target's crop, but "
                f"focal views are crops of their own. Set {name}.focal_mode=block or "
                f"{name}.focal_views=0."
            )
        else:
            focal = setup.augmentation.model_copy(update={"crop_area": settings.focal_area})
            anchors.append((ViewSpec(focal_size, focal, settings.focal_views), None))
    if not anchors:
        raise InputError(
            f"MSN needs an anchor view. Raise {name}.random_views or {name}.focal_views."
        )
    return anchors
