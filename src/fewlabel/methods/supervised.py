"""Learning from labels alone, as the fine-tuning protocols do."""

from dataclasses import replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.augment.mixing import mixing_mask
from fewlabel.augment.views import ViewSpec
from fewlabel.methods.base import Loss, Method
from fewlabel.methods.batch import Batch, View
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.hardware import send

_SMOOTHING = 0.1


class Supervised(Method):
    def __init__(
        self, encoder: Encoder, view: ViewSpec, classes: int, *, mixup: float = 0, cutmix: float = 0
    ) -> None:
        super().__init__()
        self.encoder, self.views = encoder, [view]
        self.mixup, self.cutmix = mixup, cutmix
        # Standardised features and a head of zeros: no random gradient reaches the encoder.
        self.norm = nn.BatchNorm1d(encoder.width, affine=False)
        self.head = nn.Linear(encoder.width, classes)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.encoder.modules():
            weights = list(module.parameters())
            if weights and not any(weight.requires_grad for weight in weights):
                module.eval()  # a frozen block keeps its batch statistics too
        return self

    def loss(self, batch: Batch) -> Loss:
        view, targets = batch.views[0], batch.labels
        if self.mixup or self.cutmix:
            view, targets = self.mixed(batch)
        features = view.through(self.encoder)
        logits = self.head(self.norm(features))
        return Loss(F.cross_entropy(logits.float(), targets, label_smoothing=_SMOOTHING), features)

    def mixed(self, batch: Batch) -> tuple[View, Tensor]:
        """Each image with its opposite in the batch, and the classes' shares [B, classes] of it."""
        (view,), last = batch.views, len(batch.labels) - 1
        mask = mixing_mask(
            self.views[0].size, mixup=self.mixup, cutmix=self.cutmix, generator=batch.generator
        )
        on_device = send(mask, batch.labels.device)

        def render(places: Tensor) -> Tensor:
            return view.render(places).lerp(view.render(last - places), on_device)

        own = F.one_hot(batch.labels, self.head.out_features).float()
        return replace(view, render=render), own.lerp(own.flip(0), float(mask.mean()))

    def describe(self) -> str:
        return f"{self.head.out_features:,} classes"
