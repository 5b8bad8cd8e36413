"""A small network learns a fitted model's answers (Hinton et al. 2015, arXiv 1503.02531).

It also learns to give the main directions of the teacher's features, which say more of an image
than its class does. The teacher saw each image once, as it is. N images, C classes, K directions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.augment.views import ViewSpec
from fewlabel.losses.numerics import unit, widened
from fewlabel.methods.base import Loss, Method
from fewlabel.methods.batch import Batch
from fewlabel.models.encoder import Encoder

_FEATURES_WEIGHT = 4.0


class Distillation(Method):
    """In place of a class, each image's label is its row of the teacher's tables."""

    def __init__(
        self,
        encoder: Encoder,
        view: ViewSpec,
        answers: Tensor,  # [N, C] probabilities
        directions: Tensor,  # [N, K] of length one
    ) -> None:
        super().__init__()
        self.encoder, self.views = encoder, [view]
        self.answers = nn.Buffer(answers, persistent=False)
        self.directions = nn.Buffer(directions, persistent=False)
        self.norm = nn.BatchNorm1d(encoder.width, affine=False)
        self.classes = nn.Linear(encoder.width, answers.shape[1])
        self.projection = nn.Linear(encoder.width, directions.shape[1])
        nn.init.zeros_(self.classes.weight)

    def loss(self, batch: Batch) -> Loss:
        features = batch.views[0].through(self.encoder)
        normed, answers = self.norm(features), self.answers[batch.labels]
        logits = widened(self.classes(normed))
        likeness = (unit(self.projection(normed)) * self.directions[batch.labels]).sum(dim=1)
        total = F.cross_entropy(logits, answers) + _FEATURES_WEIGHT * (1 - likeness.mean())
        agrees = torch.eq(logits.argmax(dim=1), answers.argmax(dim=1))
        return Loss(total, features, {"agreement": agrees.float().mean()})

    def describe(self) -> str:
        return f"{self.answers.shape[1]:,} classes"
