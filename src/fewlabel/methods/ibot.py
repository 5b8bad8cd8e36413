"""iBOT (Zhou et al. 2022, arXiv 2111.07832).

DINO, where blocks of patches in half of the large views give way to a mask token, and must
predict the prototypes that the target network assigns to the patches that were there.

Departure: the patches' centre follows the hidden patches alone, so that the head need not run on
the others.
"""

from typing import cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import nn

from fewlabel.augment.masks import blockwise_mask
from fewlabel.config import AreaRange
from fewlabel.hardware import send
from fewlabel.losses.baselines import patch_loss
from fewlabel.methods.base import Batch, Loss, Method, Prototypes, Setup
from fewlabel.methods.dino import DINO, Centre, DINOSettings
from fewlabel.models.encoder import Encoder
from fewlabel.models.vit import ViT


class IBOTSettings(DINOSettings):
    name = "ibot"

    prototypes: Prototypes = 8192
    small_views: NonNegativeInt = 10
    mask_ratio: AreaRange = (0.1, 0.5)
    patch_weight: NonNegativeFloat = 1.0

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return IBOT(self, self.require_vit(encoder), setup)


class IBOT(DINO):
    encoder: ViT
    settings: IBOTSettings

    def __init__(self, settings: IBOTSettings, encoder: ViT, setup: Setup) -> None:
        super().__init__(settings, encoder, setup)
        self.grid = encoder.mask_grid(setup.image_size)
        self.mask_token = nn.Parameter(torch.zeros(encoder.width))
        self.patch_centre = Centre(settings)

    def loss(self, batch: Batch) -> Loss:
        large = torch.cat([*batch.views[:2]])
        ratios = torch.empty(len(large)).uniform_(
            *self.settings.mask_ratio, generator=batch.generator
        )
        masked = torch.randperm(len(large), generator=batch.generator) % 2
        counts = (ratios * self.grid**2).ceil().long() * masked
        hidden = blockwise_mask(counts, self.grid, batch.generator)
        rows, patches = send(hidden.nonzero(), large.device).T

        tokens = self.encoder.tokens(large, hide=(send(hidden, large.device), self.mask_token))
        with torch.no_grad():
            target_tokens = cast(ViT, self.target_encoder).tokens(large)
        scores = self.target_head(target_tokens[rows, 1 + patches])
        on_patches = patch_loss(
            self.patch_centre.targets(scores, batch.progress),
            self.logits(tokens[rows, 1 + patches], batch.progress),
            hidden,
        )
        on_class = self.class_loss(tokens[:, 0], target_tokens[:, 0], batch)
        total = on_class + self.settings.patch_weight * on_patches
        return Loss(total, {"class_loss": on_class, "patch_loss": on_patches})

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.patch_centre.update()
