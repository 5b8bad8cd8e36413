"""Finding copies among the labelled images by their pixels, before any encoder has seen them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fewlabel.classify.audit import THUMBNAIL, detail
from fewlabel.classify.copies import with_copies
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.decode import decode_each, decode_whole
from fewlabel.data.labels.labelled import Labelled
from fewlabel.models.preprocessing import to_unit_range
from fewlabel.runtime.process_group import on_first

_MOST_IMAGES = 1000  # among more labels, the copies are found later, by their features


def with_copies_related(labelled: Labelled, bands: Bands) -> Labelled:
    """The same labels, where each image is related to its resized or recompressed copies."""
    return replace(labelled, copies=_copies(labelled.first(_MOST_IMAGES), bands))


@on_first
def _copies(labelled: Labelled, bands: Bands) -> dict[str, str]:
    decode = partial(decode_whole, side=THUMBNAIL, bands=bands)
    if not (decoded := dict(decode_each(labelled.images, decode, {}))):
        return {}
    pixels = torch.from_numpy(np.stack([each.pixels for each in decoded.values()]))
    details = detail(to_unit_range(pixels, pixels.device).nan_to_num())
    names = [name for name, own in zip(decoded, details, strict=True) if own.any()]  # not flat
    if not names:
        return {}
    found = with_copies(names, details[details.any(dim=1)], labelled.of(names)) or names
    return {name: str(first) for name, first in zip(names, found, strict=True) if name != first}
