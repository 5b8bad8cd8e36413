"""What the training loop needs from a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.methods.batch import Batch
from fewlabel.models.encoder import Encoder
from fewlabel.models.vit import ViT, require_vit
from fewlabel.runtime.config import Settings

Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]  # of a head's layers
Prototypes = Annotated[int, Field(ge=2)]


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
    features: Tensor  # [B, D] the encoder's, of one view, to judge the run's health by
    metrics: dict[str, Tensor] = field(default_factory=dict)  # scalars; NaN if unknown this step


class Method(nn.Module, ABC):
    """Networks, views and an objective. `state_dict` must hold all that a resume needs."""

    encoder: Encoder  # the one that takes gradient
    views: Sequence[ViewSpec]
    no_weight_decay: tuple[str, ...] = ()  # parameter names, besides biases and norms

    @abstractmethod
    def loss(self, batch: Batch) -> Loss: ...

    def after_step(self, progress: float) -> None:
        """Update what takes no gradient. `progress` runs from 0 to 1 over the schedules."""

    @abstractmethod
    def describe(self) -> str:
        """The sizes that this run uses, in a few words."""

    def start_from(self, features: Tensor) -> None:
        """Take each image's whitened `features` [N, D], if the settings ask for an index."""

    def without_extras(self) -> "Method":
        """The method itself, if this one only adds a head to another."""
        return self

    def learnt_encoder(self) -> Encoder:
        return self.encoder

    def collapse_advice(self) -> str:
        """The likely cause of a collapse, and its remedy."""
        return (
            "The usual cause is too high a rate: lower optimizer.learning_rate. Others are views "
            "that hide too much, and images that are all alike."
        )


class MethodSettings(Settings, ABC):
    name: ClassVar[str]  # for --method, and of the method's table in a recipe

    @abstractmethod
    def build(self, encoder: Encoder, setup: Setup) -> Method: ...

    @property
    def uses_labels(self) -> bool:
        """Whether labels change the weights. Otherwise they may only feed the metrics."""
        return False

    @property
    def starts_from_index(self) -> bool:
        """Whether the frozen encoders must first read the images, for `Method.start_from`."""
        return False

    def require_vit(self, encoder: Encoder) -> ViT:
        return require_vit(
            encoder,
            f"--method {self.name} works on patch tokens, so it needs a plain ViT. Give --init "
            "a ViT, or use --init none with an architecture such as vit-tiny/8.",
        )
