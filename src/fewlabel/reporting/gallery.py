"""The report's pictures, which are stored inside it."""

import base64
import math
import time
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from fewlabel.data.images.decode import decode_each
from fewlabel.data.images.origins import Images
from fewlabel.data.images.preview import Viewer, as_jpeg
from fewlabel.data.scan import first
from fewlabel.features.extract import Features, encoder_inputs
from fewlabel.features.pacing import read_until
from fewlabel.features.store import FeatureStore
from fewlabel.index.planner import REPORT_SECONDS
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.models.encoder import Encoder
from fewlabel.reporting.finding import RunImages

SIDE = 160  # of a picture, in pixels
MOST_IMAGES = 600  # on the map
_BYTES_A_PIXEL = 0.3  # which keeps the fullest report under 5 MB, whatever its images show
_ALWAYS_DECODED, _LEAST_CERTAIN = 12, 12


@dataclass(frozen=True)
class Picture:
    address: str  # which holds the picture itself; empty if the image was not found
    name: str
    label: str = ""
    detail: str = ""


def address(image: Image.Image) -> str:
    """A data URL of the image."""
    for quality in (80, 65, 50, 30, 10):
        jpeg = as_jpeg(image, quality)
        if len(jpeg) <= _BYTES_A_PIXEL * image.width * image.height:
            break
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


class Gallery:
    """A run's images, with the model's features of an even sample of them, the `pool`.

    Each section takes a part of the `seconds`, and shows fewer images if that is too short.
    """

    def __init__(
        self, store: FeatureStore, bundle: Bundle, images: RunImages, pool: Features, seconds: float
    ) -> None:
        self.bundle, self.hardware, self.seconds = bundle, store.hardware, seconds
        self.images, self.source, self.viewer = images.every, images.source, Viewer(bundle.bands)
        self.pool = pool

    @cached_property
    def encoder(self) -> Encoder:
        return self.bundle.encoder.to(self.hardware.device).eval()

    @cached_property
    def predicted(self) -> dict[str, str]:
        """The model's answer for the first images of the pool, if it has a classifier."""
        classifier = self.bundle.classifier
        labels = classifier.predict(self.pool.features[:MOST_IMAGES]) if classifier else []
        return dict(zip(self.pool.names, labels, strict=False))

    def squares(
        self, names: Iterable[str], side: int, seconds: float = math.inf
    ) -> dict[str, Image.Image]:
        """The images that can still be read, in order, until the time is up."""
        crop = None if self.bundle.preprocessing.whole else 1.0
        decode = partial(self.viewer.square, side=side, crop_fraction=crop)
        squares, deadline = {}, time.monotonic() + seconds
        for name, square in decode_each(self._found(names), decode, {}):
            squares[name] = square
            if time.monotonic() > deadline and len(squares) >= _ALWAYS_DECODED:
                break
        return squares

    def pictures(self, names: Iterable[str], seconds: float = math.inf) -> dict[str, Picture]:
        squares = self.squares(names, SIDE, seconds)
        return {name: Picture(address(square), name) for name, square in squares.items()}

    def inputs(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor, Image.Image]]:
        """Each image's name, the encoder's input, and the same square for the eye."""
        images, crop = self._found(names), self.bundle.preprocessing.crop
        for readable, batch in encoder_inputs(self.bundle, images, self.hardware, {}):
            for name, inputs in zip(readable, batch, strict=True):
                yield name, inputs, self.viewer.square(images[name], SIDE, crop)

    def least_certain(self, labelled: Container[str]) -> list[Picture]:
        """Unlabelled images, each with the classes that the model wavers between.

        They get no figure: the pool may be read in 8 bits, which moves just these confidences.
        """
        if not (classifier := self.bundle.classifier):
            return []
        names, features = self.pool.names, self.pool.features
        order = classifier.answers(classifier.probabilities(features))[1].argsort(stable=True)
        rows = [row for row in order.tolist() if names[row] not in labelled][:_LEAST_CERTAIN]
        guesses = {names[row]: classifier.guesses(features[row])[:2] for row in rows}
        return [
            replace(picture, label=" or ".join(sorted(label for _, label in guesses[name])) + "?")
            for name, picture in self.pictures(guesses).items()
        ]

    def strangest(self, labelled: Container[str]) -> list[Picture]:
        """The unlabelled images with the highest anomaly scores, each with its answer."""
        assert self.bundle.classifier
        names, features = self.pool.names, self.pool.features
        order = self.bundle.classifier.anomaly_scores(features).argsort(descending=True).tolist()
        chosen = [names[row] for row in order if names[row] not in labelled][:_LEAST_CERTAIN]
        pictures = self.pictures(chosen).items()
        return [replace(picture, label=self.predicted[name]) for name, picture in pictures]

    def _found(self, names: Iterable[str]) -> Images:
        return {name: self.images[name] for name in names if name in self.images}


def open_gallery(folder: Path, images: RunImages, store: FeatureStore) -> Gallery:
    """The gallery of a run that an earlier command finished. Its features may be in the cache."""
    bundle, wanted = load_bundle(folder), first(images.training, MOST_IMAGES)
    pool = read_until(store, bundle, wanted, time.monotonic() + REPORT_SECONDS / 2)
    return Gallery(store, bundle, images, pool, REPORT_SECONDS)
