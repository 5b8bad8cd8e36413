"""The sample files in pydicom's installed package, against pydicom's own rendering.

python benchmarks/dicom.py

Nothing is downloaded. pydicom renders with its own decoders only, so a file that they cannot
decode is counted apart.
"""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pydicom
from common import report
from pydicom import pixels

from fewlabel.data.images.decode import decoded_or_reason
from fewlabel.data.images.opening import opened
from fewlabel.data.scan import scan

_AGREES = 1.0  # the largest difference, of 255


def by_pydicom(file: Path) -> np.ndarray:
    """The first frame [H, W, C]: in 0..255 if it has a window or colours, else in its units."""
    header = pydicom.dcmread(file, force=True)
    values, kind = pixels.pixel_array(header, index=0), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
        return values / np.iinfo(values.dtype).max * 255
    if not kind.startswith("MONOCHROME"):
        return values / (2**header.BitsStored - 1) * 255
    values = pixels.apply_modality_lut(values, header)[..., None]
    if "WindowCenter" in header:
        black, white = pixels.apply_voi_lut(np.array([-1e12, 1e12]), header)
        values = (pixels.apply_voi_lut(values, header) - black) / (white - black) * 255
    elif header.BitsStored <= 8:
        values = values / (2**header.BitsStored - 1) * 255
    return 255 - values if kind == "MONOCHROME1" else values


def by_fewlabel(file: Path) -> np.ndarray:
    with opened(file) as raster:
        return raster.upright()


def main() -> None:
    warnings.simplefilter("ignore")
    files = {
        name: origin
        for name, origin in scan(Path(pydicom.__file__).parent / "data").items()
        if isinstance(origin, Path)
    }
    # All of these come first, since fewlabel gives pydicom a further decoder.
    theirs = {name: decoded_or_reason(by_pydicom, file) for name, file in files.items()}
    counts, reasons = Counter(), Counter()
    for name, file in files.items():
        ours, expected = decoded_or_reason(by_fewlabel, file), theirs[name]
        if isinstance(ours, str):
            outcome = "skipped" if isinstance(expected, str) else "skipped, but pydicom reads it"
            reasons[ours] += 1
        elif isinstance(expected, str):
            outcome = "read, but not by pydicom alone"
        else:
            gap = np.abs(ours - expected.astype(float)).max()
            outcome = "agree" if gap <= _AGREES else "differ"
        counts[outcome] += 1
        if outcome not in ("agree", "skipped"):
            report(file=name, outcome=outcome)
    report(pydicom=pydicom.__version__, files=len(files), **counts)
    report(reasons=reasons)


if __name__ == "__main__":
    main()
