"""The report's pictures of the collection and of what the saved model makes of it."""

import base64
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewlabel.augment.masks import kept_count, random_keep
from fewlabel.classify.neighbours import nearest
from fewlabel.data.images.decode import decode_each
from fewlabel.data.images.origins import Images, Origin
from fewlabel.data.images.preview import Viewer, as_jpeg
from fewlabel.data.images.scan import first
from fewlabel.features.extract import encoder_inputs
from fewlabel.features.predict import predict_from_features
from fewlabel.features.store import FeatureStore
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.models.encoder import Encoder
from fewlabel.reporting.atlas import grid_places
from fewlabel.reporting.heat import heat_map

SIDE = 160  # of a picture, in pixels
MASK_RATIOS = (0.0, 0.5, 0.7, 0.9)
_TILE, _MOST_TILES, _TILES_A_SECOND = 56, 600, 100
_UNCERTAIN, _HEAT_MAPS, _MASKED_IMAGES, _NEIGHBOURS = 18, 12, 2, 6
_HIDDEN_GREY = 128


@dataclass(frozen=True)
class Picture:
    address: str  # which holds the picture itself
    name: str
    label: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Tile:
    column: int
    row: int
    name: str
    label: str


@dataclass(frozen=True)
class Atlas:
    address: str
    tiles: list[Tile]


def address(image: Image.Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(image, quality=80)).decode()


def masked(image: Image.Image, visible: Tensor) -> Image.Image:
    """With grey over the cells [rows, columns] that are not `visible`."""
    mask = Image.fromarray(visible.numpy()).resize(image.size, Image.Resampling.NEAREST)
    return Image.composite(image, Image.new("RGB", image.size, (_HIDDEN_GREY,) * 3), mask)


class Gallery:
    """Uses the stored features, and as many more as a third of `seconds` allows."""

    def __init__(self, store: FeatureStore, bundle: Bundle, images: Images, seconds: float) -> None:
        self.bundle, self.hardware = bundle, store.hardware
        self.images, self.viewer, self._seconds = images, Viewer(bundle.bands), seconds
        wanted = first(images, _MOST_TILES) | dict(store.stored(bundle, images))
        self.pool = store.read(bundle, wanted, deadline=time.monotonic() + seconds / 3)
        classifier = self.bundle.classifier
        self.predictions = classifier and predict_from_features(classifier, self.pool, {})

    def pictures(self, names: Iterable[str]) -> dict[str, Picture]:
        """Of those that can still be read."""
        found = {name: self.images[name] for name in names if name in self.images}
        squares = decode_each(found, partial(self._square, side=SIDE), {})
        return {name: Picture(address(square), name) for name, square in squares}

    def least_certain(self) -> list[Picture]:
        if not (predictions := self.predictions):
            return []
        rows = np.argsort(predictions.confidences, kind="stable")[:_UNCERTAIN].tolist()
        shown = self.pictures(predictions.paths[row] for row in rows)
        return [
            self._judged(row, shown[n].address) for row in rows if (n := self._name(row)) in shown
        ]

    def heat_maps(self) -> Iterator[tuple[Picture, Picture]]:
        """An image of each class in turn, plain and with its heat."""
        if not (self.predictions and self.bundle.classifier):
            return
        by_class: dict[str, list[int]] = {}
        for row, label in enumerate(self.predictions.labels):
            by_class.setdefault(label, []).append(row)
        turns = sorted((turn, r) for rows in by_class.values() for turn, r in enumerate(rows))
        deadline = time.monotonic() + self._seconds / 5
        for row, inputs, plain in self._inputs([row for _, row in turns[:_HEAT_MAPS]]):
            heat = heat_map(self._encoder, self.bundle.classifier, inputs)
            if heat is None:
                return
            yield self._judged(row, address(plain)), self._judged(row, address(_lit(plain, heat)))
            if time.monotonic() > deadline:
                return

    @torch.no_grad()
    def masked_neighbours(self) -> Iterator[list[Picture]]:
        """Rows of a masked image and then its nearest whole ones."""
        grid, known = self._encoder.mask_grid(self.bundle.image_size), unit(self.pool.features)
        rows = range(min(_MASKED_IMAGES, len(known) - 1))
        for row, inputs, plain in self._inputs(rows):
            order = random_keep(1, grid**2, 0, torch.Generator().manual_seed(row))
            for ratio in MASK_RATIOS:
                keep = order[:, : max(1, kept_count(grid**2, ratio))]
                features = self._encoder(inputs[None], keep.to(inputs.device)).cpu()
                found = nearest(known, unit(features), k=_NEIGHBOURS + 1)[1][0].tolist()
                others = [self._name(other) for other in found if other != row][:_NEIGHBOURS]
                visible = torch.isin(torch.arange(grid**2), keep).view(grid, grid)
                query = address(masked(plain, visible))
                yield [
                    Picture(query, self._name(row), f"{ratio:.0%} masked"),
                    *self.pictures(others).values(),
                ]

    def atlas(self) -> Atlas | None:
        count = min(_MOST_TILES, max(64, int(_TILES_A_SECOND * self._seconds)))
        rows = {name: row for row, name in enumerate(self.pool.names[:count])}
        wanted, squares = {name: self.images[name] for name in rows}, {}
        deadline = time.monotonic() + self._seconds / 4
        for name, square in decode_each(wanted, partial(self._square, side=_TILE), {}):
            squares[name] = square
            if time.monotonic() > deadline and len(squares) >= 24:
                break
        if not squares:
            return None
        places = grid_places(self.pool.features[[rows[name] for name in squares]])
        width, height = (_TILE * (1 + max(each)) for each in zip(*places, strict=True))
        sheet, tiles = Image.new("RGB", (width, height), "white"), []
        for (name, square), (column, row) in zip(squares.items(), places, strict=True):
            sheet.paste(square, (_TILE * column, _TILE * row))
            label = self.predictions.labels[rows[name]] if self.predictions else ""
            tiles.append(Tile(column, row, name, label))
        return Atlas(address(sheet), tiles)

    @cached_property
    def _encoder(self) -> Encoder:
        return self.bundle.encoder.to(self.hardware.device).eval()

    def _square(self, origin: Origin, side: int) -> Image.Image:
        return self.viewer.square(origin, side, None if self.bundle.preprocessing.whole else 1.0)

    def _name(self, row: int) -> str:
        return self.pool.names[row]

    def _judged(self, row: int, picture: str) -> Picture:
        assert self.predictions
        strange = ", unfamiliar" if self.predictions.unfamiliar[row] else ""
        detail = f"{self.predictions.confidences[row]:.0%}{strange}"
        return Picture(picture, self._name(row), self.predictions.labels[row], detail)

    def _inputs(self, rows: Sequence[int]) -> Iterator[tuple[int, Tensor, Image.Image]]:
        """What the encoder takes of each, and the same square for the eye."""
        numbers = {self._name(row): row for row in rows}
        images = {name: self.images[name] for name in numbers}
        crop = self.bundle.preprocessing.crop
        for names, batch in encoder_inputs(self.bundle, images, self.hardware, {}):
            for name, inputs in zip(names, batch, strict=True):
                yield numbers[name], inputs, self.viewer.square(images[name], SIDE, crop)


def _lit(image: Image.Image, heat: Tensor) -> Image.Image:
    smooth = Image.fromarray(heat.sqrt().numpy()).resize(image.size, Image.Resampling.BICUBIC)
    strength = np.asarray(smooth).clip(0, 1)[..., None]
    grey = 0.7 * np.asarray(image.convert("L"))[..., None]
    glow = np.array([255, 40, 0]) + strength**3 * np.array([0, 200, 40])
    return Image.fromarray((grey + 0.8 * strength * (glow - grey)).astype(np.uint8))
