"""How a collection's stored values become an encoder's channels. It is saved with the model."""

from typing import Any, Literal

from pydantic import PositiveInt, SerializerFunctionWrapHandler, model_serializer

from fewlabel.data.images.kinds import Stack
from fewlabel.runtime.config import Settings

Depth = Literal["integer", "float"]  # of values that are not bytes, which always span 0..255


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
    """The default is for ordinary pictures: grey or colour, read as 8-bit RGB."""

    count: PositiveInt | None = None  # in each file; None for pictures
    picked: tuple[PositiveInt, ...] | None = None  # numbered from 1; None takes all
    wide: bool = False  # whether decoded images keep 16 bits
    ranges: dict[Depth, Range] = {}  # noqa: RUF012 (pydantic copies defaults)
    # Of each channel in 0..1. None where the encoder's own statistics apply.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    stack: Stack = "first"

    @model_serializer(mode="wrap")
    def _without_default_stack(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Saved models and cache keys mention the stack only if it is projected."""
        fields = dump(self)
        if self.stack == "first":
            fields.pop("stack", None)
        return fields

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

    def suit(self, found: "Bands") -> bool:
        """Whether a model with these bands can read the collection that has `found` as it is."""
        if (self.count, self.picked, self.wide) != (found.count, found.picked, found.wide):
            return False
        if self.stack != found.stack:
            return False
        return not self.wide or all(
            depth in self.ranges and self.ranges[depth].overlaps(span)
            for depth, span in found.ranges.items()
        )

    def can_scale(self, found: "Bands") -> bool:
        """Whether images that have `found`, which may be only a few, are on this model's scale."""

        def mostly_inside(span: Range, own: Range) -> bool:
            return all(
                min(high, top) - max(low, bottom) >= (high - low) / 4
                for low, high, bottom, top in zip(
                    span.low, span.high, own.low, own.high, strict=False
                )
            )

        if not (self.wide and found.wide):
            return self.wide == found.wide
        return all(
            depth in self.ranges and mostly_inside(span, self.ranges[depth])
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
        projection = [] if self.stack == "first" else [f"the {self.stack} of each stack"]
        return ", ".join([which, *([] if self.wide else ["8-bit"]), *spans, *projection])


PICTURES = Bands()
