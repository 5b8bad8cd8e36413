"""BYOL (Grill et al. 2020, arXiv 2006.07733).

Each view predicts a moving-average network's projection of the other. There are no negatives.
"""

import torch
from pydantic import PositiveInt
from torch import nn

from fewlabel.losses.baselines import byol_loss
from fewlabel.methods.base import Loss, Method, Setup, Widths
from fewlabel.methods.batch import Batch
from fewlabel.methods.crops import TwoViewSettings
from fewlabel.methods.momentum import follow, follower
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head
from fewlabel.runtime.config import Fraction
from fewlabel.runtime.schedules import cosine


class BYOLSettings(TwoViewSettings):
    name = "byol"

    projector: Widths = (4096, 256)
    predictor_width: PositiveInt = 4096
    target_momentum: Fraction = 0.996

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return BYOL(self, encoder, setup)


class BYOL(Method):
    def __init__(self, settings: BYOLSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings, self.views, self.encoder = settings, settings.large_views(setup), encoder
        width = settings.projector[-1]
        self.projector = mlp_head((encoder.width, *settings.projector), activation=nn.ReLU)
        self.predictor = mlp_head((width, settings.predictor_width, width), activation=nn.ReLU)
        self.target_encoder, self.target_projector = follower(encoder), follower(self.projector)

    def loss(self, batch: Batch) -> Loss:
        features = [view.through(self.encoder) for view in batch.views]
        p1, p2 = (self.predictor(self.projector(each)) for each in features)
        with torch.no_grad():
            z1, z2 = (self.target_projector(v.through(self.target_encoder)) for v in batch.views)
        return Loss(byol_loss(p1, z2) + byol_loss(p2, z1), features[0])

    def after_step(self, progress: float) -> None:
        pairs = (self.target_encoder, self.encoder), (self.target_projector, self.projector)
        follow(*pairs, momentum=cosine(self.settings.target_momentum, 1.0, progress))

    def describe(self) -> str:
        return f"momentum {self.settings.target_momentum}"
