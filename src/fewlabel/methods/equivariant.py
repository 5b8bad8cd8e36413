"""A head, for any method, that must tell how a view was flipped or turned.

The method's own head can still discard that, but the encoder has to keep it. So the features are
equivariant, which MSN leaves as an open problem. The idea is that of E-SSL (Dangovski et al. 2022,
arXiv 2111.00899), with mirror images as well as turns.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewlabel.augment.views import ViewSpec
from fewlabel.methods.base import Loss, Method, Setup
from fewlabel.methods.batch import Batch
from fewlabel.models.encoder import Encoder
from fewlabel.models.heads import mlp_head
from fewlabel.runtime.hardware import send

ORIENTATIONS = 8  # four quarter turns, and their mirror images
_HEAD_WIDTH = 512
_AS_SAVED = {"horizontal_flip": 0.0, "vertical_flip": 0.0, "transpose": 0.0}


def oriented(pixels: Tensor, orientations: Tensor) -> Tensor:
    """Squares [B, C, S, S], each flipped down, across and diagonally by the bits of its number."""
    down, across, diagonally = ((orientations & bit).bool().view(-1, 1, 1, 1) for bit in (1, 2, 4))
    pixels = torch.where(down, pixels.flip(2), pixels)
    pixels = torch.where(across, pixels.flip(3), pixels)
    return torch.where(diagonally, pixels.mT, pixels)


class Equivariant(Method):
    """It costs one more view, of other images, so that `method` sees the batch that it would."""

    def __init__(self, method: Method, weight: float, setup: Setup) -> None:
        super().__init__()
        self.encoder = method.encoder  # first, since the optimiser knows its weights by this name
        self.method, self.weight, self.views = method, weight, method.views
        self.no_weight_decay = tuple(f"method.{name}" for name in method.no_weight_decay)
        self.upright = ViewSpec(setup.image_size, setup.augmentation.model_copy(update=_AS_SAVED))
        self.head = mlp_head((self.encoder.width, _HEAD_WIDTH, ORIENTATIONS), activation=nn.ReLU)

    def loss(self, batch: Batch) -> Loss:
        own = self.method.loss(batch)
        (view,) = batch.another(self.upright).views
        drawn = torch.randint(ORIENTATIONS, (len(view),), generator=batch.generator)
        given = send(drawn, own.total.device)
        features = view.through(lambda pixels, how: self.encoder(oriented(pixels, how)), given)
        logits = self.head(features).float()
        right = (logits.argmax(dim=1) == given).float().mean()
        return replace(
            own,
            total=own.total + self.weight * F.cross_entropy(logits, given),
            metrics=own.metrics | {"orientation_accuracy": right},
        )

    def after_step(self, progress: float) -> None:
        self.method.after_step(progress)

    def describe(self) -> str:
        return f"{self.method.describe()}, and a head for the orientation"

    def without_extras(self) -> Method:
        return self.method

    def learnt_encoder(self) -> Encoder:
        return self.method.learnt_encoder()

    def collapse_advice(self) -> str:
        return self.method.collapse_advice()
