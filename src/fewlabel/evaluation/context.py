"""What every protocol works with: an encoder, the test set, and features computed only once."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fewlabel.augment.views import Augmentation
from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.cache.stream import StreamedImages, readable
from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import ImageSource, class_numbers
from fewlabel.data.images.survey import cached_side, survey
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.extract import Features, embed_images
from fewlabel.models.bundle import Bundle
from fewlabel.request import Evaluation
from fewlabel.runtime.hardware import Hardware

CROPS_AND_FLIPS = Augmentation(crop_area=(0.08, 1.0), crops_only=True)


@dataclass(frozen=True)
class Scored:
    """A protocol's answer for the test images, whose labels it never sees."""

    names: list[str]
    classes: list[str]
    scores: Tensor  # [M, classes]; the highest wins
    chosen: dict[str, float] = field(default_factory=dict)  # on the validation split


@dataclass
class ProtocolContext:
    bundle: Bundle
    test: Images
    asked: Evaluation
    hardware: Hardware
    skipped: dict[str, str]
    _known: dict[str, Tensor] = field(default_factory=dict)

    def features(self, images: Images) -> Features:
        """Frozen features of the readable images' centres."""
        new = {n: p for n, p in images.items() if n not in self._known and n not in self.skipped}
        if new:
            embedded = embed_images(self.bundle, new, self.hardware, self.skipped)
            self._known.update(zip(embedded.names, embedded.features, strict=True))
        names = [name for name in images if name in self._known]
        if not names:
            raise none_readable(images, self.skipped)
        return Features(names, torch.stack([self._known[name] for name in names]))

    def decoded(self, train: Labelled, classes: list[str]) -> ImageSource:
        """The images ready for augmentation, numbered by their place in `classes`."""
        bands = self.bundle.bands
        side = cached_side(self.bundle.image_size, survey(train.images, bands).short_edge)
        index = {label: number for number, label in enumerate(classes)}
        numbers = {name: index[label] for name, label in train.labels.items()}
        if cached := decode_once(
            train.images, side=side, skipped=self.skipped, numbers=numbers, bands=bands
        ):
            return cached
        images = readable(train.images, bands, self.skipped)
        return StreamedImages(images, side, class_numbers(images, numbers), bands)

    def with_seed(self, seed: int) -> "ProtocolContext":
        return replace(self, asked=replace(self.asked, seed=seed))
