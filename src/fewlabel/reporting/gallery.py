"""What the report's sections draw on: the images, and what the saved model makes of them."""

import math
import time
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

from PIL import Image
from torch import Tensor

from fewlabel.data.images.decode import decode_each
from fewlabel.data.images.origins import Images
from fewlabel.data.images.preview import Viewer
from fewlabel.data.images.scan import first
from fewlabel.features.extract import Features, encoder_inputs
from fewlabel.features.pacing import read_until
from fewlabel.features.predict import predict_from_features
from fewlabel.features.store import FeatureStore
from fewlabel.index.planner import REPORT_SECONDS
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.models.encoder import Encoder
from fewlabel.reporting.finding import RunImages
from fewlabel.reporting.pictures import SIDE, Picture, address
from fewlabel.storage.record import RunRecord

_ENOUGH_IMAGES, _ALWAYS_DECODED = 600, 24


class Gallery:
    """The `pool` has the model's features of an even sample. With fewer `seconds` it shows less."""

    def __init__(
        self, store: FeatureStore, bundle: Bundle, images: RunImages, pool: Features, seconds: float
    ) -> None:
        self.bundle, self.hardware, self.seconds = bundle, store.hardware, seconds
        self.images, self.source, self.viewer = images.every, images.source, Viewer(bundle.bands)
        self.pool = pool
        self.predictions = bundle.classifier and predict_from_features(bundle.classifier, pool, {})

    @cached_property
    def encoder(self) -> Encoder:
        return self.bundle.encoder.to(self.hardware.device).eval()

    def squares(
        self, names: Iterable[str], side: int, seconds: float = math.inf
    ) -> dict[str, Image.Image]:
        """Of those that can still be read, in order, until the time is up."""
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
        """What the encoder takes of each, and the same square for the eye."""
        images, crop = self._found(names), self.bundle.preprocessing.crop
        for readable, batch in encoder_inputs(self.bundle, images, self.hardware, {}):
            for name, inputs in zip(readable, batch, strict=True):
                yield name, inputs, self.viewer.square(images[name], SIDE, crop)

    def _found(self, names: Iterable[str]) -> Images:
        return {name: self.images[name] for name in names if name in self.images}


def open_gallery(
    folder: Path, record: RunRecord, images: RunImages, store: FeatureStore
) -> Gallery:
    """For a run that an earlier command finished. Most of its features are still in the cache."""
    bundle, count = load_bundle(folder), record.reading.image_count if record.reading else 0
    wanted = first(images.training, max(count, _ENOUGH_IMAGES))
    pool = read_until(store, bundle, wanted, time.monotonic() + REPORT_SECONDS / 2)
    return Gallery(store, bundle, images, pool, REPORT_SECONDS)
