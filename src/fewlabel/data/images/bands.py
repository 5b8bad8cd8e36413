"""How a collection's stored values become an encoder's channels. It is saved with the model."""

from typing import Literal

from pydantic import PositiveInt

from fewlabel.data.images.kinds import Reading, StackRule
from fewlabel.runtime.config import Settings

Depth = Literal["integer", "float"]  # of values that are not bytes, which always span 0..255
_MOST_ZOOM = 1.4


class Range(Settings):
    """For each channel, the stored values that become 0 and 1."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    def overlaps(self, other: "Range") -> bool:
        """Whether, in every channel, the two share a quarter of the span that they cover."""
        return all(
            min(high, top) - max(low, bottom) >= (max(high, top) - min(low, bottom)) / 4
            for low, high, bottom, top in zip(
                self.low, self.high, other.low, other.high, strict=True
            )
        )


class Bands(Settings):
    """A field that a saved model leaves out has its default, so no default may change."""

    count: PositiveInt | None = None  # in each file; None for pictures
    picked: tuple[PositiveInt, ...] | None = None  # numbered from 1; None takes all
    wide: bool = False  # whether decoded images keep 16 bits
    ranges: dict[Depth, Range] = {}  # noqa: RUF012 (pydantic copies defaults)
    # Of each channel in 0..1. None where the encoder's own statistics apply.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    stack: StackRule = "first"
    calibrated: bool = False  # whether values are taken in the files' units, or else as stored
    # What the files say, if most of them agree:
    names: tuple[str, ...] | None = None  # of each channel
    units: tuple[str, ...] | None = None  # likewise; a blank where they do not say
    colours: tuple[int, ...] | None = None  # the stored bands for red, green and blue, from 0
    image_metres: float | None = None  # the side of a square that is as large as an image

    @property
    def reading(self) -> Reading:
        return Reading(self.stack, self.calibrated)

    @property
    def channels(self) -> int:
        return len(self.picked) if self.picked else self.count or 3

    @property
    def are_colours(self) -> bool:
        return self.count is None

    @property
    def pixel_type(self) -> str:
        return "uint16" if self.wide else "uint8"

    def decoded_bytes(self, side: int) -> int:
        return side * side * self.channels * (1 + self.wide)

    def range_for(self, depth: Depth | None) -> Range | None:
        """In the files' own units, it does not matter how a value is stored."""
        if depth and depth not in self.ranges and self.calibrated and self.wide:
            return next(iter(self.ranges.values()), None)
        return self.ranges.get(depth) if depth else None

    def covers_as_much(self, image_metres: float | None) -> bool:
        """Whether images of that size show things about as large as the model saw them."""
        if not (self.image_metres and image_metres):
            return True
        return 1 / _MOST_ZOOM < image_metres / self.image_metres < _MOST_ZOOM

    def suit(self, found: "Bands") -> bool:
        """Whether a model with these bands can read the collection that has `found` as it is."""
        if (self.count, self.picked, self.wide) != (found.count, found.picked, found.wide):
            return False
        if self.stack != found.stack and (self.stack, found.stack) != ("first", "auto"):
            return False
        said = ((self.names, found.names), (self.units, found.units))
        if any(own and other and own != other for own, other in said):
            return False
        return self.covers_as_much(found.image_metres) and all(
            not self.wide or (depth in self.ranges and self.ranges[depth].overlaps(span))
            for depth, span in found.ranges.items()
        )

    def __str__(self) -> str:
        which = f"all {self.count} bands" if self.count else "grey or colour"
        if self.picked:
            which = f"band{'s' * (len(self.picked) > 1)} {' '.join(map(str, self.picked))}"
            which += f" of {self.count}"
        spans = [
            f"{depth} values from {min(span.low):g} to {max(span.high):g}"
            for depth, span in self.ranges.items()
        ]
        projection = [f"the {self.stack} of each stack"] if self.stack in ("max", "mean") else []
        return ", ".join([which, *([] if self.wide else ["8-bit"]), *spans, *projection])


PICTURES = Bands(stack="auto", calibrated=True)  # grey or colour, read as 8-bit RGB
