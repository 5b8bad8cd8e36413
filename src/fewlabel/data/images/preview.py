"""Images as a person should see them, whatever their depth and bands."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from fewlabel.data.images.bands import Bands
from fewlabel.data.images.decode import Pixels, decode_centre, decode_within
from fewlabel.data.images.origins import Origin, Window
from fewlabel.errors import InputError

_USUAL_LEVEL, _LEAST_GAMMA = 0.4, 0.35
_SURROUNDINGS_BRIGHTNESS = 0.8


@dataclass(frozen=True)
class Viewer:
    """One rule serves the whole collection, so a dim image stays dimmer than a bright one."""

    bands: Bands
    shown: Sequence[int] = ()  # the bands for red, green and blue, or one for grey; from 1

    def __post_init__(self) -> None:
        if len(self.shown) not in (0, 1, 3) or set(self.shown) - set(self._numbers):
            raise InputError(
                "--show-bands takes three of the bands in use, for red, green and blue, or one "
                f"for grey. Choose among {' '.join(map(str, self._numbers))}."
            )

    def whole(self, origin: Origin, longest: int) -> Image.Image:
        return self.of_pixels(decode_within(origin, side=longest, bands=self.bands).pixels)

    def in_surroundings(self, origin: Origin, longest: int) -> Image.Image:
        """A window, outlined among its neighbours. Any other image is shown whole."""
        if not (isinstance(origin, Window) and origin.grid):
            return self.whole(origin, longest)
        scene, size = origin.scene, origin.width
        width, height = min(3 * size, scene.width), min(3 * size, scene.height)
        x = min(max(origin.x - size, 0), scene.width - width)
        y = min(max(origin.y - size, 0), scene.height - height)
        around = self.whole(Window(scene, x, y, width, height, origin.scale), longest)
        zoom = longest / max(width, height)
        around = around.resize((round(width * zoom), round(height * zoom)))
        left, top = origin.x - x, origin.y - y
        box = (
            round(zoom * left),
            round(zoom * top),
            round(zoom * (left + size)),
            round(zoom * (top + size)),
        )
        picture = around.point(lambda level: level * _SURROUNDINGS_BRIGHTNESS)
        picture.paste(around.crop(box), box[:2])
        ImageDraw.Draw(picture).rectangle(box, outline="black", width=7)
        ImageDraw.Draw(picture).rectangle(box, outline="yellow", width=4)
        return picture

    def square(self, origin: Origin, side: int, crop_fraction: float | None = 1.0) -> Image.Image:
        centre = decode_centre(origin, side=side, crop_fraction=crop_fraction, bands=self.bands)
        return self.of_pixels(centre.pixels)

    def picture(self, values: NDArray[np.floating]) -> Image.Image:
        """From `values` [H, W, C] in 0..1."""
        return self.of_pixels((values.clip(0, 1) * 65535).astype(np.uint16))

    def explanation(self) -> str:
        """How the pictures were made from the bands. Empty if they show the images as they are."""
        names = [_named([self._numbers[channel] for channel in group]) for group in self._groups()]
        sentences = []
        if len(set(names)) == 1 and self.bands.count != 1:
            sentences.append(f"The pictures show {names[0]} in grey.")
        elif len(set(names)) > 1 and (self.shown or not self.bands.are_colours):
            red, green, blue = names
            sentences.append(
                f"The pictures are in false colour: red is {red}, green is {green} and blue is "
                f"{blue}."
            )
        if self.bands.stack in ("max", "mean"):
            sentences.append(f"Each picture is the {self.bands.stack} of a stack.")
        if self.bands.wide:
            sentences.append("Brightness is stretched, by one rule for all the images.")
        return " ".join(sentences)

    def of_pixels(self, pixels: Pixels) -> Image.Image:
        if pixels.dtype == np.uint8 and self.bands.are_colours and not self.shown:
            return Image.fromarray(pixels)
        top = np.iinfo(pixels.dtype).max
        planes = []
        for group in self._groups():
            levels = (255.5 * (np.arange(top + 1) / top) ** self._gamma(group)).astype(np.uint8)
            planes.append(levels[pixels[..., group].sum(axis=2, dtype=np.uint32) // len(group)])
        return Image.fromarray(np.stack(planes, axis=2))

    @property
    def _numbers(self) -> list[int]:
        return list(self.bands.picked or range(1, self.bands.channels + 1))

    def _groups(self) -> list[list[int]]:
        """The channels whose mean is red, green and blue."""
        count = self.bands.channels
        if self.shown:
            return [[self._numbers.index(number)] for number in (list(self.shown) * 3)[:3]]
        if count <= 4:
            return [[channel % count] for channel in range(3)]
        # Spectra are stored from short waves to long.
        return [part.tolist() for part in np.array_split(np.arange(count), 3)][::-1]

    def _gamma(self, group: list[int]) -> float:
        """Deep images use little of their range, so their mean is lifted towards mid-grey."""
        if not (self.bands.wide and self.bands.mean):
            return 1.0
        mean = np.take(self.bands.mean, [0, 1, 2] if self.bands.are_colours else group).mean()
        gamma = math.log(_USUAL_LEVEL) / math.log(np.clip(mean, 1e-6, _USUAL_LEVEL))
        return max(gamma, _LEAST_GAMMA)


def _named(bands: list[int]) -> str:
    if len(bands) == 1:
        return f"band {bands[0]}"
    if bands == list(range(bands[0], bands[-1] + 1)):
        return f"the mean of bands {bands[0]} to {bands[-1]}"
    return f"the mean of bands {', '.join(map(str, bands))}"


def as_jpeg(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()
