"""A picture of several images with their captions."""

import math
from functools import partial

from PIL import Image, ImageDraw, ImageFont

from fewlabel.data.images.decode import decode_each
from fewlabel.data.images.origins import Images
from fewlabel.data.images.preview import Viewer

_SIDE, _GAP, _CAPTION, _FONT_SIZE = 192, 8, 38, 13  # pixels


def contact_sheet(captioned: Images, viewer: Viewer) -> Image.Image:
    columns = min(len(captioned), math.ceil(math.sqrt(2 * len(captioned))))
    across, down, rows = _SIDE + _GAP, _SIDE + _CAPTION, math.ceil(len(captioned) / columns)
    sheet = Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    squares = decode_each(captioned, partial(viewer.square, side=_SIDE), {})
    for number, (caption, square) in enumerate(squares):
        left, top = _GAP + number % columns * across, _GAP + number // columns * down
        sheet.paste(square, (left, top))
        title, _, name = caption.encode(errors="replace").decode().partition("\n")
        name = " ".join(name.split())
        while font.getlength(name) > _SIDE:
            name = "…" + name[2:]
        pen.text((left, top + _SIDE + 2), f"{title}\n{name}", "black", font, spacing=2)
    return sheet
