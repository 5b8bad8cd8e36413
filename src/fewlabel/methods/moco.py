"""MoCo v2 (Chen et al. 2020, arXiv 2003.04297).

A view's query must pick the other view's key, from a moving-average network, out of a queue of
earlier keys.

Departure: the authors shuffle keys between GPUs so that batch norm cannot give the pair away;
here parts of the batch stand in for the GPUs.
"""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fewlabel.losses.baselines import moco_loss
from fewlabel.methods.base import Loss, Method, Setup, Widths
from fewlabel.methods.batch import Batch, View
from fewlabel.methods.crops import TwoViewSettings
from fewlabel.methods.momentum import follow, follower
from fewlabel.methods.support import SupportSet, queue_size
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head
from fewlabel.runtime.config import Fraction
from fewlabel.runtime.hardware import send

_PARTS, _SMALLEST_PART = 8, 16


class MoCoSettings(TwoViewSettings):
    name = "moco"

    projector: Widths = (2048, 128)
    temperature: PositiveFloat = 0.2
    queue_size: PositiveInt | None = None  # a quarter of the images, up to max_queue_size
    max_queue_size: PositiveInt = 65_536
    target_momentum: Fraction = 0.999
    second_view_blur: Fraction = 0.5
    second_view_solarize: Fraction = 0.0

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return MoCo(self, encoder, setup)


class MoCo(Method):
    def __init__(self, settings: MoCoSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings, self.views, self.encoder = settings, settings.large_views(setup), encoder
        widths = (encoder.width, *settings.projector)
        self.projector = mlp_head(widths, activation=nn.ReLU, hidden_norm=False)
        self.target_encoder, self.target_projector = follower(encoder), follower(self.projector)
        size = queue_size(
            settings.queue_size, settings.max_queue_size, setup, option="moco.queue_size"
        )
        self.queue = SupportSet(size, widths[-1])
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        self.parts = min(_PARTS, max(1, has_batch_norm * setup.batch_size // _SMALLEST_PART))

    def loss(self, batch: Batch) -> Loss:
        first, second = batch.views
        features = self._in_parts(self.encoder, first)
        queries = self.projector(features)
        with torch.no_grad():
            order = torch.randperm(len(second), generator=batch.generator)
            shuffled = self._in_parts(self.target_encoder, second.only(order))
            keys = self.target_projector(shuffled[send(order.argsort(), shuffled.device)])
        self._newest = (keys, batch.labels)
        temperature = self.settings.temperature
        return Loss(moco_loss(queries, keys, self.queue.entries, temperature=temperature), features)

    def _in_parts(self, encoder: Encoder, view: View) -> Tensor:
        parts = torch.arange(len(view)).tensor_split(self.parts)
        return torch.cat([view.only(rows).through(encoder) for rows in parts])

    def after_step(self, progress: float) -> None:
        self.queue.push(*self._newest)
        pairs = (self.target_encoder, self.encoder), (self.target_projector, self.projector)
        follow(*pairs, momentum=self.settings.target_momentum)

    def describe(self) -> str:
        return f"queue of {len(self.queue):,}"
