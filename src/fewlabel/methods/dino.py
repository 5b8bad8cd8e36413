"""DINO (Caron et al. 2021, arXiv 2104.14294).

Every view must predict the prototypes that a moving-average network assigns to the other large
views. It differs from MSN in masking nothing, and in centring those targets in place of ME-MAX.
"""

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fewlabel.losses.baselines import centred_targets, swapped_loss
from fewlabel.losses.numerics import cosine_logits, prototype_use
from fewlabel.methods.base import Loss, Method, Prototypes, Setup, Widths
from fewlabel.methods.batch import Batch
from fewlabel.methods.crops import MultiCropSettings
from fewlabel.methods.momentum import follow, follower
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head, random_prototypes
from fewlabel.runtime.config import AreaRange, Fraction
from fewlabel.runtime.schedules import cosine, linear


class DINOSettings(MultiCropSettings):
    name = "dino"

    head: Widths = (2048, 2048, 256)
    prototypes: Prototypes = 65_536
    temperature: PositiveFloat = 0.1
    target_temperature: PositiveFloat = 0.04
    final_target_temperature: PositiveFloat = 0.07  # reached after a tenth of the run
    centre_momentum: Fraction = 0.9
    target_momentum: Fraction = 0.996
    frozen_prototypes_fraction: Fraction = 0.01  # of the run, at its start
    small_views: NonNegativeInt = 8
    small_area: AreaRange = (0.05, 0.4)

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return DINO(self, encoder, setup)


class PrototypeHead(nn.Module):
    """From features [M, D] to their cosines [M, K] with the prototypes."""

    def __init__(self, width: int, settings: DINOSettings) -> None:
        super().__init__()
        self.mlp = mlp_head((width, *settings.head), activation=nn.GELU, hidden_norm=False)
        # Random biases would outweigh the input, and start every image at the same point.
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
        self.prototypes = random_prototypes(settings.prototypes, settings.head[-1])

    def forward(self, features: Tensor, *, frozen: bool = False) -> Tensor:
        prototypes = self.prototypes.detach() if frozen else self.prototypes
        return cosine_logits(self.mlp(features), prototypes, temperature=1)


class Centre(nn.Module):
    """The moving mean of the target's scores. A batch joins it only after its own step."""

    mean: Tensor  # [K]
    newest: Tensor  # [K] the mean of this step's scores

    def __init__(self, settings: DINOSettings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("mean", torch.zeros(settings.prototypes))

    def targets(self, scores: Tensor, progress: float) -> Tensor:
        settings = self.settings
        temperature = linear(
            settings.target_temperature, settings.final_target_temperature, min(1, 10 * progress)
        )
        return centred_targets(scores, self.mean, temperature=temperature)

    def update(self) -> None:
        self.mean.lerp_(self.newest, 1 - self.settings.centre_momentum)


class DINO(Method):
    no_weight_decay: tuple[str, ...] = ("head.prototypes",)

    def __init__(self, settings: DINOSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings, self.encoder = settings, encoder
        self.views = settings.all_views(encoder, setup)
        self.head = PrototypeHead(encoder.width, settings)
        self.target_encoder, self.target_head = follower(encoder), follower(self.head)
        self.centre = Centre(settings)

    def loss(self, batch: Batch) -> Loss:
        large = batch.views[0].joined(batch.views[1])
        with torch.no_grad():
            target_features = large.through(self.target_encoder)
        return self.class_loss(large.through(self.encoder), target_features, batch)

    def class_loss(self, features: Tensor, target_features: Tensor, batch: Batch) -> Loss:
        """The loss, given both networks' features [2 * B, D] of the large views."""
        features = torch.cat([features, *(view.through(self.encoder) for view in batch.views[2:])])
        scores, B = self.target_head(target_features), len(batch.labels)
        self.centre.newest = scores.mean(dim=0)
        targets = self.centre.targets(scores, batch.progress).unflatten(0, (-1, B))
        logits = self.logits(features, batch.progress).unflatten(0, (-1, B))
        use = prototype_use(logits[0].log_softmax(dim=1))
        return Loss(swapped_loss(targets, logits), features[:B], use)

    def logits(self, features: Tensor, progress: float) -> Tensor:
        frozen = progress < self.settings.frozen_prototypes_fraction
        return self.head(features, frozen=frozen) / self.settings.temperature

    def after_step(self, progress: float) -> None:
        self.centre.update()
        pairs = (self.target_encoder, self.encoder), (self.target_head, self.head)
        follow(*pairs, momentum=cosine(self.settings.target_momentum, 1.0, progress))

    def learnt_encoder(self) -> Encoder:
        return self.target_encoder

    def describe(self) -> str:
        return f"{self.settings.prototypes:,} prototypes"
