"""Nearest-Neighbour Contrastive Learning (Dwibedi et al. 2021, arXiv 2104.14548).

Each view's nearest neighbour among earlier projections is the positive for the other view's
prediction. The defaults of its settings are the paper's; crops, colour and the optimiser are the
recipe's.

Departures: the support set shrinks with the collection unless its size is given; and the
loss's terms are averaged, not summed.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fewlabel.augment.views import ViewSpec
from fewlabel.config import Fraction
from fewlabel.errors import InputError
from fewlabel.losses.nnclr import nearest, neighbour_loss
from fewlabel.losses.numerics import unit
from fewlabel.methods.base import Loss, Method, MethodSettings, Setup
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head


class NNCLRSettings(MethodSettings):
    projector: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2048, 2048, 256)
    predictor_width: PositiveInt = 4096
    temperature: PositiveFloat = 0.1
    column_term: bool = True
    queue_size: PositiveInt | None = None  # a quarter of the images, up to max_queue_size
    max_queue_size: PositiveInt = 98_304
    second_view_blur: Fraction = 0.1
    second_view_solarize: Fraction = 0.2

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return NNCLR(self, encoder, setup)


class SupportSet(nn.Module):
    """A first-in, first-out queue of unit vectors, random at the start."""

    entries: Tensor  # [Q, D]
    oldest: Tensor  # index of the next entry to go

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("entries", unit(torch.randn(size, width)))
        self.register_buffer("oldest", torch.tensor(0))

    def neighbours(self, queries: Tensor) -> Tensor:
        return self.entries[nearest(queries, self.entries)]

    def push(self, vectors: Tensor) -> None:
        size = len(self.entries)
        rows = (self.oldest + torch.arange(len(vectors), device=vectors.device)) % size
        self.entries[rows] = unit(vectors.detach())
        self.oldest.add_(len(vectors)).remainder_(size)


class NNCLR(Method):
    def __init__(self, settings: NNCLRSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings = settings
        second = setup.augmentation.model_copy(
            update={"blur": settings.second_view_blur, "solarize": settings.second_view_solarize}
        )
        self.views = [ViewSpec(setup.image_size, each) for each in (setup.augmentation, second)]
        self.encoder = encoder
        width = settings.projector[-1]
        self.projector = mlp_head(
            (encoder.width, *settings.projector), activation=nn.ReLU, final_norm=True
        )
        self.predictor = mlp_head((width, settings.predictor_width, width), activation=nn.ReLU)
        self.support = SupportSet(_queue_size(settings, setup), width)
        self._newest = torch.empty(0, width)

    def loss(self, views: Sequence[Tensor], generator: torch.Generator) -> Loss:
        # A pass for each view, so that batch norm cannot relate an image's two views.
        z1, z2 = (self.projector(self.encoder(view)) for view in views)
        n1, n2 = self.support.neighbours(torch.cat([z1, z2])).chunk(2)
        one_way, other_way = (
            neighbour_loss(
                neighbours,
                self.predictor(projections),
                temperature=self.settings.temperature,
                column_term=self.settings.column_term,
            )
            for neighbours, projections in ((n1, z2), (n2, z1))
        )
        self._newest = z1.detach()
        similarity = (unit(self._newest) * n1).sum(dim=1).mean()
        return Loss((one_way + other_way) / 2, {"neighbour_similarity": similarity})

    def after_step(self, progress: float) -> None:
        self.support.push(self._newest)

    def describe(self) -> str:
        return f"queue of {len(self.support.entries):,}"


def _queue_size(settings: NNCLRSettings, setup: Setup) -> int:
    if settings.queue_size is None:
        # In a queue as long as the collection, an image's neighbour is its own earlier view.
        return max(setup.batch_size, min(settings.max_queue_size, setup.image_count // 4))
    if settings.queue_size < setup.batch_size:
        raise InputError(
            f"nnclr.queue_size={settings.queue_size} cannot hold one batch of {setup.batch_size}. "
            "Raise it, or lower batch_size."
        )
    return settings.queue_size
