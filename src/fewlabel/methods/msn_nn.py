"""MSN's masked anchors, with NNCLR's neighbours as their targets. It is in neither paper.

An anchor must find another image that looks like its own: the prototypes of one from a queue of
the target network's projections, or else that image itself in an index of the whole collection.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.losses.nnclr import similarities
from fewlabel.losses.numerics import cosine_logits, eigenpairs, unit, with_fixed_signs
from fewlabel.methods.base import Loss, Method, Setup
from fewlabel.methods.batch import Batch
from fewlabel.methods.msn import MSN, MaskedAnchors, MSNSettings
from fewlabel.methods.support import SupportSet, queue_size
from fewlabel.models.encoder import Encoder


class MSNNNSettings(MSNSettings):
    name = "msn-nn"

    support: Literal["fifo", "index"] = "fifo"
    top_k: PositiveInt = 1
    queue_size: PositiveInt | None = None  # a quarter of the images, up to max_queue_size
    max_queue_size: PositiveInt = 98_304

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return (FromIndex if self.starts_from_index else FromQueue)(self, encoder, setup)

    @property
    def starts_from_index(self) -> bool:
        return self.support == "index"


class FromQueue(MSN):
    def __init__(self, settings: MSNNNSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__(settings, encoder, setup)
        size = queue_size(
            settings.queue_size, settings.max_queue_size, setup, option="msn-nn.queue_size"
        )
        self.support, self.top_k = SupportSet(size, settings.head[-1]), min(settings.top_k, size)

    def to_predict(self, batch: Batch) -> Tensor:
        projections = super().to_predict(batch)
        self._newest = (projections, batch.labels)
        return self.support.neighbours(
            projections, batch.generator, top_k=self.top_k, processes=batch.processes
        ).vectors

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.support.push(*self._newest)

    def describe(self) -> str:
        return f"{super().describe()}, queue of {len(self.support):,}"


class FromIndex(MaskedAnchors):
    """Each image is a prototype, which starts as its features in the index and follows its anchors.

    So the targets are good from the first step, and no target network has to compute them. They
    cover all the images evenly, so they need no ME-MAX, and no prior for uneven classes.
    """

    def __init__(self, settings: MSNNNSettings, encoder: Encoder, setup: Setup) -> None:
        if settings.views_share != "nothing":
            raise InputError(
                "With msn-nn.support=index there is no target view, so drop msn-nn.views_share."
            )
        super().__init__(settings, encoder, setup)
        self.entries = nn.Buffer(unit(torch.randn(setup.image_count, settings.head[-1])))
        self.top_k = min(settings.top_k, setup.image_count)

    @torch.no_grad()
    def start_from(self, features: Tensor) -> None:
        rows, width = features - features.mean(dim=0), self.entries.shape[1]
        rows = rows @ with_fixed_signs(eigenpairs(rows.T @ rows)[1][:, -width:])
        self.entries.copy_(unit(F.pad(rows, (width - rows.shape[1], 0))))

    def loss(self, batch: Batch) -> Loss:
        features, count = self.anchor_features(batch), len(batch.rows)
        anchors = self.head(features)
        self._newest = batch.rows, unit(anchors[:count].detach())
        # An image is its own nearest.
        nearest = similarities(self.entries[batch.rows], self.entries).topk(self.top_k).indices
        logits = cosine_logits(anchors, self.entries, temperature=self.settings.temperature)
        log_p = logits.log_softmax(dim=1).gather(1, nearest.repeat(len(anchors) // count, 1))
        return Loss(-log_p.mean(), features[:count])

    def after_step(self, progress: float) -> None:
        rows, anchors = self._newest
        self.entries[rows] = unit(anchors.lerp(self.entries[rows], self.settings.target_momentum))

    def describe(self) -> str:
        return f"{super().describe()}, the {self.top_k} nearest of {len(self.entries):,} images"
