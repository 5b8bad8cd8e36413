"""SwAV (Caron et al. 2020, arXiv 2006.09882).

Sinkhorn rounds turn each large view's similarities to the prototypes into a code, which every
other view must predict.

Departure: there is no queue of features for small batches; use fewer prototypes instead.
"""

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from fewlabel.losses.baselines import swav_loss
from fewlabel.losses.numerics import cosine_logits, prototype_use, unit
from fewlabel.methods.base import Loss, Method, Prototypes, Setup, Widths
from fewlabel.methods.batch import Batch
from fewlabel.methods.crops import MultiCropSettings
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head, random_prototypes
from fewlabel.runtime.config import Fraction


class SwAVSettings(MultiCropSettings):
    name = "swav"

    projector: Widths = (2048, 128)
    prototypes: Prototypes = 3000
    temperature: PositiveFloat = 0.1
    target_temperature: PositiveFloat = 0.05
    sinkhorn_iterations: PositiveInt = 3
    frozen_prototypes_fraction: Fraction = 0.01  # of the run, at its start
    small_views: NonNegativeInt = 6
    second_view_blur: Fraction = 0.5
    second_view_solarize: Fraction = 0.0

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return SwAV(self, encoder, setup)


class SwAV(Method):
    no_weight_decay = ("prototypes",)

    def __init__(self, settings: SwAVSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings, self.encoder = settings, encoder
        self.views = settings.all_views(encoder, setup)
        self.projector = mlp_head((encoder.width, *settings.projector), activation=nn.ReLU)
        self.prototypes = random_prototypes(settings.prototypes, settings.projector[-1])

    def loss(self, batch: Batch) -> Loss:
        settings = self.settings
        first, second, *small = batch.views
        features = torch.cat(
            [view.through(self.encoder) for view in (first.joined(second), *small)]
        )
        frozen = batch.progress < settings.frozen_prototypes_fraction
        prototypes = self.prototypes.detach() if frozen else self.prototypes
        scores = cosine_logits(self.projector(features), prototypes, temperature=1)
        total = swav_loss(
            scores.unflatten(0, (-1, len(first))),
            temperature=settings.temperature,
            epsilon=settings.target_temperature,
            iterations=settings.sinkhorn_iterations,
        )
        use = prototype_use((scores[: len(first)] / settings.temperature).log_softmax(dim=1))
        return Loss(total, features[: len(first)], use)

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        self.prototypes.copy_(unit(self.prototypes))

    def describe(self) -> str:
        return f"{self.settings.prototypes:,} prototypes"
