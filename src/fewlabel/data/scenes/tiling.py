"""How large images are cut into windows. It is saved with the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    tile: int  # a window's side, in the pixels that are read
    stride: int  # from one window to the next, likewise
    magnification: float | None = None  # at which slides are read
    pixel_metres: float | None = None  # the side of a pixel that is read, in scenes with a scale

    def flags(self) -> list[str]:
        words = ["--tile", str(self.tile)]
        if self.stride != self.tile:
            words += ["--stride", str(self.stride)]
        if self.magnification:
            words += ["--magnification", f"{self.magnification:g}"]
        return words


class NewTiling(Tiling):
    """One that no model has settled, so that its pixels' size is taken from the scenes."""
