"""iBOT (Zhou et al. 2022, arXiv 2111.07832).

DINO, where blocks of patches in half of the large views give way to a mask token, and must
predict the prototypes that the target network assigns to the patches that were there.

Departure: the patches' centre follows the hidden patches alone, so that the head need not run on
the others.
"""

from functools import partial
from typing import cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from fewlabel.augment.masks import blockwise_mask
from fewlabel.losses.baselines import patch_loss, sum_by_image
from fewlabel.methods.base import Loss, Method, Prototypes, Setup
from fewlabel.methods.batch import Batch
from fewlabel.methods.dino import DINO, Centre, DINOSettings
from fewlabel.models.encoder import Encoder
from fewlabel.models.vit import ViT
from fewlabel.runtime.config import AreaRange
from fewlabel.runtime.hardware import send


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
        large = batch.views[0].joined(batch.views[1])
        ratios = torch.empty(len(large)).uniform_(
            *self.settings.mask_ratio, generator=batch.generator
        )
        masked = torch.randperm(len(large), generator=batch.generator) % 2
        counts = (ratios * self.grid**2).ceil().long() * masked
        hidden = blockwise_mask(counts, self.grid, batch.generator)
        outputs = large.through(partial(self._by_image, progress=batch.progress), hidden)
        widths = [self.encoder.width, self.encoder.width, self.settings.prototypes, 1]
        features, target_features, score_sums, costs = outputs.split(widths, dim=1)
        self.patch_centre.newest = score_sums.detach().sum(dim=0) / int(counts.sum())
        on_class = self.class_loss(features, target_features.detach(), batch)
        return Loss(
            on_class.total + self.settings.patch_weight * costs.mean(),
            on_class.features,
            {"class_loss": on_class.total, "patch_loss": costs.mean(), **on_class.metrics},
        )

    def _by_image(self, images: Tensor, hidden: Tensor, *, progress: float) -> Tensor:
        """Side by side: both class tokens, the hidden patches' summed scores, and their cost."""
        rows, patches = send(hidden.nonzero(), images.device).T
        tokens = self.encoder.tokens(images, hide=(send(hidden, images.device), self.mask_token))
        with torch.no_grad():
            target_tokens = cast(ViT, self.target_encoder).tokens(images)
        scores = self.target_head(target_tokens[rows, 1 + patches])
        costs = patch_loss(
            self.patch_centre.targets(scores, progress),
            self.logits(tokens[rows, 1 + patches], progress),
            hidden,
        )
        columns = [tokens[:, 0], target_tokens[:, 0], sum_by_image(scores, hidden), costs[:, None]]
        return torch.cat(columns, dim=1)

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.patch_centre.update()
