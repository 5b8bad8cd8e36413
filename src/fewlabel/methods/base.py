"""What the training loop needs from a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.config import Settings
from fewlabel.models.encoder import Encoder


@dataclass(frozen=True)
class Setup:
    """The facts of a run that shape a method."""

    image_size: int
    batch_size: int
    image_count: int
    augmentation: Augmentation


@dataclass(frozen=True)
class Loss:
    total: Tensor
    metrics: dict[str, Tensor]  # scalars for the log


class Method(nn.Module, ABC):
    """Networks, views and an objective. `state_dict` must hold all that a resume needs."""

    encoder: Encoder  # the one that takes gradient
    views: Sequence[ViewSpec]
    no_weight_decay: tuple[str, ...] = ()  # parameter names, besides biases and norms

    @abstractmethod
    def loss(self, views: Sequence[Tensor], generator: torch.Generator) -> Loss:
        """The objective, given a normalised batch [count * B, C, H, W] for each of `self.views`."""

    @abstractmethod
    def after_step(self, progress: float) -> None:
        """Update what takes no gradient. `progress` runs from 0 to 1 over the schedules."""

    @abstractmethod
    def describe(self) -> str:
        """The sizes that this run uses, in a few words."""

    def learnt_encoder(self) -> Encoder:
        return self.encoder


class MethodSettings(Settings, ABC):
    @abstractmethod
    def build(self, encoder: Encoder, setup: Setup) -> Method: ...
