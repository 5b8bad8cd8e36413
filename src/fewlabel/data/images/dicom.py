"""DICOM images and their units, through pydicom. No header's text leaves this module."""

import warnings
from dataclasses import replace
from functools import cache
from typing import IO, Any

import numpy as np

from fewlabel.data.images.kinds import Reading
from fewlabel.data.images.raster import Raster, Values, projected, projection_for
from fewlabel.errors import require_extra
from fewlabel.runtime.progress import say_once

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# These give values with no fixed meaning, which each file's own window makes comparable.
_UNCALIBRATED = ("MR", "CR", "DX", "MG", "IO", "PX", "RG", "RF", "XA", "US")
_BELOW_AIR = -1100  # in Hounsfield units; a CT scanner pads with such values, and may not say so
# The transfer syntaxes that Pillow cannot always decode: lossless or 12-bit JPEG, and later kinds.
_JPEG, _JPEG_LS, _JPEG_2000 = (
    [f"1.2.840.10008.1.2.4.{number}" for number in numbers]
    for numbers in ((51, 57, 70), (80, 81), (90, 91, 201, 202, 203))
)


def dicom_raster(file: IO[bytes], reading: Reading) -> Raster:
    """Grey values in their units, or else 8 bits as a viewer shows them."""
    header = _read(file)
    if not any(name in header for name in _PIXELS):
        raise ValueError("it is a DICOM file with no image, such as a report or a plan")
    if "TotalPixelMatrixColumns" in header and _frame_count(header) > 1:
        raise ValueError("it is a DICOM slide, whose frames are tiles: convert it to a tiled TIFF")
    if header.get("BurnedInAnnotation") == "YES":
        say_once("Warning: some DICOM images have text in their pixels, which a report will show.")
    if not all(header.get(name) for name in ("Rows", "Columns", "PhotometricInterpretation")):
        raise ValueError("its DICOM header does not say the image's size and colours")
    is_grey = header.PhotometricInterpretation.startswith("MONOCHROME")
    has_units = reading.calibrated and header.get("Modality") not in _UNCALIBRATED
    is_shown = not is_grey or _is_bytes(header) or (_is_for_display(header) and not has_units)

    def frame(number: int) -> Values:
        stored = _stored(header, number)
        if not is_grey:
            return _colour(stored, header)
        values = _grey(stored, header, number, is_shown)
        if reading.calibrated:
            values[_is_padding(stored, header, number)] = 0 if is_shown else np.nan
        return values

    shape, count = (header.Rows, header.Columns, 1 if is_grey else 3), _frame_count(header)
    kind = np.dtype(np.uint8 if is_shown else np.float32)
    first = Raster(shape, kind, lambda: frame(0), is_dicom=True)
    if has_units and not is_shown:
        first = replace(first, window=_window_bounds(header), units=_units(header))
    return projected(first, frame, count, projection_for("?" * (count > 1), reading))


def dicom_pixel_metres(file: IO[bytes]) -> float | None:
    file.seek(0)
    header = _read(file, stop_before_pixels=True)
    measures = _of_frame(header, 0, "PixelMeasuresSequence")
    millimetres = measures.get("PixelSpacing") or header.get("ImagerPixelSpacing") or 0
    return float(np.abs(np.ravel(millimetres)).mean()) / 1000 or None


def _read(file: IO[bytes], **options: Any) -> Any:
    pydicom = _pydicom()
    header = pydicom.dcmread(file, force=True, **options)
    if not header.file_meta.get("TransferSyntaxUID"):  # old scanners wrote no file header
        is_implicit, is_little = header.original_encoding
        uid = pydicom.uid
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return header


@cache
def _pydicom() -> Any:
    require_extra("pydicom", extra="dicom", purpose="Reading DICOM")
    import pydicom

    warnings.filterwarnings("ignore", module="pydicom")  # its remarks quote the header's values
    for decoder in map(pydicom.pixels.get_decoder, (*_JPEG, *_JPEG_LS, *_JPEG_2000)):
        if "fewlabel" not in decoder.available_plugins:  # pydicom tries its own plugins first
            decoder.add_plugin("fewlabel", (__name__, "decode_frame"))
    return pydicom


def is_available(syntax: str) -> bool:
    """pydicom asks this of every plugin."""
    return True


def decode_frame(source: bytes, runner: Any) -> bytes:
    """Our decoding plugin for pydicom."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG:
        # With the same space on both sides, the colours are left for pydicom to convert.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(source)
    else:
        values = imagecodecs.jpeg2k_decode(source)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(values.shape[-1] != runner.samples_per_pixel))
    return values.astype(runner.pixel_dtype).tobytes()


def _frame_count(header: Any) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _stored(header: Any, number: int) -> Values:
    try:
        return _pydicom().pixels.pixel_array(header, index=number)
    except RuntimeError as error:  # whose first line only says that all its decoders failed
        cause = str(error).splitlines()[-1].split(": ", 1)[-1]
        raise ValueError(f"its pixels cannot be decoded ({cause})") from error


def _colour(stored: Values, header: Any) -> Values:
    bits = header.BitsStored
    if header.PhotometricInterpretation == "PALETTE COLOR":
        stored = _pydicom().pixels.apply_color_lut(stored, header)[..., :3]
        # Some scanners keep a palette of 8 bits in entries of 16.
        bits = 16 if stored.max() > 255 else 8
    return _as_bytes(stored / (2**bits - 1)) if bits != 8 else stored.astype(np.uint8)


def _is_bytes(header: Any) -> bool:
    """Whether its grey values are stored as an 8-bit picture's are."""
    is_plain = _rescaled(np.arange(2), _rescale(header, 0)).tolist() == [0, 1]
    return header.get("BitsStored", 32) <= 8 and not header.get("PixelRepresentation") and is_plain


def _is_for_display(header: Any) -> bool:
    """Whether the file says which grey values are black and white."""
    window = _window(header, 0)
    return bool(window.get("VOILUTSequence")) or _has_window(window)


def _window_bounds(header: Any) -> tuple[float, float] | None:
    """The ends of its first window, among the values that `_grey` gives."""
    if not _has_window(window := _window(header, 0)):
        return None
    centre, half = _first(window.WindowCenter), _first(window.WindowWidth) / 2
    centre = float(_positive(np.array(centre), header, _rescale(header, 0)))
    return centre - half, centre + half


def _units(header: Any) -> tuple[str] | None:
    known = {"BQML": "Bq/ml", "CNTS": "counts", "GML": "g/ml"}  # those that PET scanners use
    unit = "HU" if header.get("Modality") == "CT" else known.get(str(header.get("Units")))
    return (unit,) if unit else None


def _is_padding(stored: Values, header: Any, number: int) -> Values:
    """The pixels that only fill the rectangle, by the standard's part 3, C.7.5.1.1.2."""
    names = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    # Some scanners write a negative value as if it had no sign.
    ends = np.array([header.get(n) for n in names if isinstance(header.get(n), int)], np.int64)
    ends = ends.astype(stored.dtype)
    padding = (stored >= ends.min()) & (stored <= ends.max()) if ends.size else np.False_
    if header.get("Modality") == "CT":
        padding = padding | (_rescaled(stored, _rescale(header, number)) < _BELOW_AIR)
    return np.broadcast_to(padding, stored.shape)


def _positive(values: Values, header: Any, rescale: Any) -> Values:
    if header.PhotometricInterpretation != "MONOCHROME1":
        return values
    return _rescaled(_extremes(header), rescale).sum(dtype=np.float64) - values


def _grey(stored: Values, header: Any, number: int, is_shown: bool) -> Values:
    rescale, window = _rescale(header, number), _window(header, number)
    values = _rescaled(stored, rescale)
    is_negative = header.PhotometricInterpretation == "MONOCHROME1"
    if not is_shown:
        return _positive(values, header, rescale).astype(np.float32)[..., None]
    if window.get("VOILUTSequence"):
        unit = _through_table(values, window.VOILUTSequence[0], header)
    elif _has_window(window):
        unit = _through_window(values, window)
    else:
        unit = values / (2**header.BitsStored - 1)
    return _as_bytes(1 - unit if is_negative else unit)[..., None]


def _rescaled(stored: Values, rescale: Any) -> Values:
    if rescale.get("ModalityLUTSequence"):
        return _pydicom().pixels.apply_modality_lut(stored.astype(np.int64), rescale)
    slope, intercept = rescale.get("RescaleSlope") or 1, rescale.get("RescaleIntercept") or 0
    return stored * np.float64(slope) + np.float64(intercept)


def _extremes(header: Any) -> Values:
    """The least and the greatest value that could be stored."""
    levels = 2 ** header.get("BitsStored", 0)
    return np.array([0, levels - 1]) - (levels // 2 if header.get("PixelRepresentation") else 0)


def _through_table(values: Values, table: Any, header: Any) -> Values:
    """pydicom's `apply_voi` would wrap around in a long table of 8-bit entries."""
    count, first, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        order = "<" if header.file_meta.TransferSyntaxUID.is_little_endian else ">"
        entries = np.frombuffer(entries, "u1" if len(entries) == count else f"{order}u2")
    places = (values.round().astype(np.int64) - first).clip(0, len(entries) - 1)
    return np.asarray(entries)[places] / (2**bits - 1)


def _through_window(values: Values, window: Any) -> Values:
    """In 0..1, by the standard's part 3, C.11.2.1.2. Of several windows, the first is used."""
    centre, width = _first(window.WindowCenter), _first(window.WindowWidth)
    shape = str(window.get("VOILUTFunction") or "LINEAR").upper()
    if shape == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if shape == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return (values - centre) / width + 0.5


def _has_window(window: Any) -> bool:
    if window.get("WindowCenter") in (None, "") or window.get("WindowWidth") in (None, ""):
        return False
    return _first(window.WindowWidth) > 0


def _rescale(header: Any, number: int) -> Any:
    return _of_frame(header, number, "PixelValueTransformationSequence")


def _window(header: Any, number: int) -> Any:
    return _of_frame(header, number, "FrameVOILUTSequence")


def _of_frame(header: Any, number: int, sequence: str) -> Any:
    """Where a frame's settings are: enhanced files keep them for each frame, or shared."""
    own = header.get("PerFrameFunctionalGroupsSequence") or []
    shared = header.get("SharedFunctionalGroupsSequence") or []
    groups = [*own[number : number + 1], *shared]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), header)


def _first(value: Any) -> float:
    return float(np.ravel(value)[0])


def _as_bytes(unit: Values) -> Values:
    return (unit.clip(0, 1) * 255).round().astype(np.uint8)
