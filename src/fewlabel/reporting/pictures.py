"""Pictures that are stored inside the report."""

import base64
from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from fewlabel.data.images.preview import as_jpeg

SIDE = 160  # of a picture, in pixels
_BYTES_A_PIXEL = 0.3  # which keeps the fullest report under 5 MB, whatever its images show
_HIDDEN_GREY = 128


@dataclass(frozen=True)
class Picture:
    address: str  # which holds the picture itself; empty if the image was not found
    name: str
    label: str = ""
    detail: str = ""


def address(image: Image.Image) -> str:
    for quality in (80, 65, 50, 30, 10):
        jpeg = as_jpeg(image, quality)
        if len(jpeg) <= _BYTES_A_PIXEL * image.width * image.height:
            break
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def masked(image: Image.Image, visible: Tensor) -> Image.Image:
    """With grey over the cells [rows, columns] that are not `visible`."""
    mask = Image.fromarray(visible.numpy()).resize(image.size, Image.Resampling.NEAREST)
    return Image.composite(image, Image.new("RGB", image.size, (_HIDDEN_GREY,) * 3), mask)
