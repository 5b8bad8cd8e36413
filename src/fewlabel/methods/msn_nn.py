"""MSN's masked anchors, with NNCLR's neighbours as their targets. It is in neither paper.

An anchor predicts the prototypes of another image that looks like its own. That image comes from
a queue of the target network's projections, or from an index of the whole collection.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.losses.numerics import unit
from fewlabel.methods.base import Method, Setup
from fewlabel.methods.batch import Batch
from fewlabel.methods.msn import MSN, MaskedAnchors, MSNSettings
from fewlabel.methods.support import SupportSet, queue_size
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.hardware import send

_CLUSTERING_ROUNDS = 10
_QUERIES = 1024  # whose neighbours are sought at once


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
    """Each image has an entry, which starts as its whitened features and then follows its anchors.

    So the targets are good from the first step, and no target network has to compute them.
    """

    def __init__(self, settings: MSNNNSettings, encoder: Encoder, setup: Setup) -> None:
        if settings.views_share != "nothing":
            raise InputError(
                "With msn-nn.support=index there is no target view, so drop msn-nn.views_share."
            )
        super().__init__(settings, encoder, setup)
        count = setup.image_count
        self.entries = nn.Buffer(unit(torch.randn(count, settings.head[-1])))
        # An image is its own nearest.
        self.neighbours = nn.Buffer(
            torch.arange(count)[:, None].repeat(1, min(settings.top_k, count))
        )

    @torch.no_grad()
    def start_from(self, features: Tensor) -> None:
        rows = unit(features - features.mean(dim=0)).to(self.entries)
        nearest = [
            (part @ rows.T).topk(self.neighbours.shape[1]).indices for part in rows.split(_QUERIES)
        ]
        self.neighbours.copy_(torch.cat(nearest))
        # For a narrower head, this drops the first directions, which the whitening trusts least.
        self.entries.copy_(unit(F.pad(rows, (self.entries.shape[1] - rows.shape[1], 0))))
        centres = self.entries[torch.arange(len(self.prototypes)) % len(rows)]
        for _ in range(_CLUSTERING_ROUNDS):
            members = F.one_hot((self.entries @ centres.T).argmax(dim=1), len(centres)).float()
            centres = unit(members.T @ self.entries + 1e-3 * centres)
        self.prototypes.copy_(centres * self.prototypes.norm(dim=1, keepdim=True))

    def to_predict(self, batch: Batch) -> Tensor:
        self._rows = batch.rows
        ranks = torch.randint(self.neighbours.shape[1], batch.rows.shape, generator=batch.generator)
        return self.entries[self.neighbours[batch.rows, send(ranks, batch.rows.device)]]

    def after_step(self, progress: float) -> None:
        self.entries[self._rows] = unit(self.entries[self._rows] + unit(self.first_anchors))

    def describe(self) -> str:
        return f"{super().describe()}, one of {self.neighbours.shape[1]} neighbours"
