"""What every protocol works with: an encoder, the test set and the feature store."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from fewlabel.augment.views import Augmentation
from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.cache.stream import StreamedImages, readable
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import ImageSource, class_numbers
from fewlabel.data.images.survey import cached_side, survey
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.extract import Features
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle
from fewlabel.options.comparing import ProtocolOptions

CROPS_AND_FLIPS = Augmentation(crop_area=(0.08, 1.0), crops_only=True)


@dataclass(frozen=True)
class Scored:
    """A protocol's answer for the test images, whose labels it never sees."""

    names: list[str]
    classes: list[str]
    scores: Tensor  # [M, classes]; the highest wins
    chosen: dict[str, float] = field(default_factory=dict)  # on the validation split


@dataclass(frozen=True)
class ProtocolContext:
    bundle: Bundle
    test: Images
    asked: ProtocolOptions
    store: FeatureStore
    checkpoints: Path | None = None  # for the protocols that tune the encoder

    def features(self, images: Images) -> Features:
        """Frozen features of the readable images."""
        return self.store.read(self.bundle, images)

    def decoded(self, train: Labelled, classes: list[str]) -> ImageSource:
        """The images ready for augmentation, numbered by their place in `classes`."""
        bands = self.bundle.bands
        side = cached_side(self.bundle.image_size, survey(train.images, bands).short_edge)
        index = {label: number for number, label in enumerate(classes)}
        numbers = {name: index[label] for name, label in train.labels.items()}
        if cached := decode_once(
            train.images, side=side, skipped=self.store.skipped, numbers=numbers, bands=bands
        ):
            return cached
        images = readable(train.images, bands, self.store.skipped)
        return StreamedImages(images, side, class_numbers(images, numbers), bands)

    def with_seed(self, seed: int) -> "ProtocolContext":
        return replace(self, asked=replace(self.asked, seed=seed))
