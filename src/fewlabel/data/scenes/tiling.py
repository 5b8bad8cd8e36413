"""How large images are cut into windows. It is saved with the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    tile: int  # a window's side, in the pixels that are read
    stride: int  # from one window to the next, likewise
    magnification: float | None = None  # at which slides are read

    def flags(self) -> list[str]:
        words = ["--tile", str(self.tile)]
        if self.stride != self.tile:
            words += ["--stride", str(self.stride)]
        if self.magnification:
            words += ["--magnification", f"{self.magnification:g}"]
        return words
