"""A decoding plugin for pydicom, on imagecodecs, for the compressions that Pillow lacks.

They are lossless and 12-bit JPEG, JPEG-LS, and some JPEG 2000. pydicom tries its own plugins first.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

_NAME = "fewlabel"
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)


def register() -> None:
    for decoder in map(get_decoder, (*_JPEG, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000)):
        if _NAME not in decoder.available_plugins:
            decoder.add_plugin(_NAME, (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    """pydicom asks this of every plugin."""
    return True


def decode_frame(source: bytes, runner: Any) -> bytes:
    if runner.transfer_syntax in _JPEG:
        # With the same space on both sides, the colours are left for pydicom to convert.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(source)
    else:
        values = imagecodecs.jpeg2k_decode(source)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(values.shape[-1] != runner.samples_per_pixel))
    return values.astype(runner.pixel_dtype).tobytes()
