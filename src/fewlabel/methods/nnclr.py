"""Nearest-Neighbour Contrastive Learning (Dwibedi et al. 2021, arXiv 2104.14548).

Each view's nearest neighbour among earlier projections is the positive for the other view's
prediction. The defaults of its settings are the paper's; crops, colour and the optimiser are the
recipe's.

Departures: the support set shrinks with the collection unless its size is given; and the
loss's terms are averaged, not summed.
"""

import math
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fewlabel.data.images.source import UNLABELLED
from fewlabel.errors import InputError
from fewlabel.losses.nnclr import neighbour_loss
from fewlabel.losses.numerics import unit
from fewlabel.methods.base import Loss, Method, Setup, Widths
from fewlabel.methods.batch import Batch, View
from fewlabel.methods.crops import MultiCropSettings
from fewlabel.methods.momentum import follow, follower
from fewlabel.methods.support import SupportSet, queue_size
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head
from fewlabel.runtime.config import Fraction
from fewlabel.runtime.hardware import send
from fewlabel.runtime.schedules import cosine


class NNCLRSettings(MultiCropSettings):
    name = "nnclr"

    projector: Widths = (2048, 2048, 256)
    predictor_width: NonNegativeInt = 4096  # 0: no predictor
    temperature: PositiveFloat = 0.1
    column_term: bool = True
    same_view_negatives: bool = False
    positive: Literal["neighbour", "view", "oracle"] = "neighbour"
    top_k: PositiveInt = 1
    soft_temperature: PositiveFloat | None = None
    support: Literal["fifo", "random", "fresh"] = "fifo"
    queue_size: PositiveInt | None = None  # a quarter of the images, up to max_queue_size
    max_queue_size: PositiveInt = 98_304
    target_momentum: Fraction | None = None  # None: no momentum encoder

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return NNCLR(self, encoder, setup)

    @property
    def uses_labels(self) -> bool:
        return self.positive == "oracle"


class NNCLR(Method):
    def __init__(self, settings: NNCLRSettings, encoder: Encoder, setup: Setup) -> None:
        super().__init__()
        self.settings = settings
        self.views = settings.all_views(encoder, setup)
        self.encoder = encoder
        width = settings.projector[-1]
        self.projector = mlp_head(
            (encoder.width, *settings.projector), activation=nn.ReLU, final_norm=True
        )
        self.predictor = nn.Sequential()
        if settings.predictor_width:
            self.predictor = mlp_head((width, settings.predictor_width, width), activation=nn.ReLU)
        self.support = _support(settings, setup)
        if settings.target_momentum is not None:
            self.target_encoder, self.target_projector = follower(encoder), follower(self.projector)

    def loss(self, batch: Batch) -> Loss:
        settings = self.settings
        # A pass for each view, so that batch norm cannot relate an image's two views.
        features = [view.through(self.encoder) for view in batch.views]
        z1, z2, *small = map(self.projector, features)
        keys = [z1, z2] if settings.target_momentum is None else map(self._key, batch.views[:2])
        positives, metrics = self._positives(torch.cat([*keys]), batch)
        n1, n2 = positives.chunk(2)
        pairs = [(n1, self.predictor(z2)), (n2, self.predictor(z1))]
        for projections in small:
            pairs += [(n, p) for p in self.predictor(projections).split(len(z1)) for n in (n1, n2)]
        terms = [
            neighbour_loss(
                *pair,
                temperature=settings.temperature,
                column_term=settings.column_term,
                same_view_negatives=settings.same_view_negatives,
            )
            for pair in pairs
        ]
        return Loss(torch.stack(terms).mean(), features[0], metrics)

    @torch.no_grad()
    def _key(self, view: View) -> Tensor:
        """What looks up neighbours and enters the support set."""
        if self.settings.target_momentum is None:
            return self.projector(view.through(self.encoder))
        return self.target_projector(view.through(self.target_encoder))

    def _positives(self, keys: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The positives [2 * B, D] for both views' `keys`."""
        settings, support = self.settings, self.support
        if support is None:
            return keys, {}
        keys, labels, B = keys.detach(), batch.labels.repeat(2), len(batch.labels)
        if settings.support == "fresh":
            for _ in range(math.ceil(len(support) / B)):
                others = batch.another(self.views[0])
                support.push(self._key(others.views[0]), others.labels)
        found = support.neighbours(
            keys,
            batch.generator,
            top_k=settings.top_k,
            soft_temperature=settings.soft_temperature,
            classes=labels if settings.uses_labels else None,
            processes=batch.processes,
        )
        rows = None
        if settings.support == "random":
            rows = send(torch.randperm(len(support), generator=batch.generator)[:B], keys.device)
        self._newest = (keys[:B], batch.labels, rows)
        known = (labels != UNLABELLED) & (found.labels != UNLABELLED)
        return found.vectors, {
            "neighbour_similarity": (unit(keys) * found.vectors).sum(dim=1)[:B].mean(),
            "neighbour_same_class": (known & (labels == found.labels)).sum() / known.sum(),
            "neighbour_age": found.ages.float().mean() * (settings.support != "fresh"),
        }

    def after_step(self, progress: float) -> None:
        if self.support is not None and self.settings.support != "fresh":
            self.support.push(*self._newest)
        if (momentum := self.settings.target_momentum) is not None:
            pairs = (self.target_encoder, self.encoder), (self.target_projector, self.projector)
            follow(*pairs, momentum=cosine(momentum, 1.0, progress))

    def describe(self) -> str:
        if self.support is None:
            return "each view's own positive"
        labels = ", using labels" if self.settings.uses_labels else ""
        return f"queue of {len(self.support):,}{labels}"


def _support(settings: NNCLRSettings, setup: Setup) -> SupportSet | None:
    choices = {
        "nnclr.top_k": settings.top_k > 1,
        "nnclr.soft_temperature": settings.soft_temperature is not None,
        "nnclr.support": settings.support != "fifo",
    }
    if settings.positive == "view":
        if unused := [option for option, chosen in choices.items() if chosen]:
            raise InputError(
                f"{unused[0]} chooses neighbours, but nnclr.positive=view uses none. Drop one."
            )
        return None
    if settings.top_k > 1 and settings.soft_temperature is not None:
        raise InputError(
            "nnclr.top_k picks one neighbour, and nnclr.soft_temperature averages all. Drop one."
        )
    size = queue_size(
        settings.queue_size, settings.max_queue_size, setup, option="nnclr.queue_size"
    )
    if settings.top_k > size:
        raise InputError(
            f"nnclr.top_k={settings.top_k} is more than the {size:,} entries of the support set. "
            "Lower it, or raise nnclr.queue_size."
        )
    return SupportSet(size, settings.projector[-1])
