"""What the formats share: a description, weights for one size, and the check."""

from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewlabel.errors import FewlabelError
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier

_TOLERANCE = 1e-4  # of the largest value, or of one
_OF_BANDS = {
    "count", "picked", "ranges", "stack", "calibrated", "names", "units", "colours", "image_metres",
}  # fmt: skip


def description(bundle: Bundle) -> dict[str, Any]:
    """All that is needed to prepare an image and to read the answer."""
    preprocessing, classifier = bundle.preprocessing, bundle.classifier
    mean, std = preprocessing.statistics
    part = "the central square that spans crop_fraction of its shorter edge"
    if preprocessing.whole:
        part = "the whole of it, squeezed into a square"
    return {
        "classes": list(classifier.classes) if classifier else None,
        "thresholds": classifier.thresholds_by_class() if classifier else None,
        "image_size": bundle.image_size,
        "crop_fraction": preprocessing.crop or 1.0,
        "whole": preprocessing.whole,
        "resize": f"Turn the image upright. Take {part}, and resize that to image_size, "
        "bicubically with antialiasing.",
        "values": "8-bit pictures are RGB, divided by 255. Deeper values are clipped to low..high "
        "of bands.ranges, by channel, and scaled to 0..1. bands.picked counts from 1. "
        "Transparent pixels are laid on white, and no-data pixels take the mean. "
        "If bands.calibrated, a file's scale and offset apply first, bands.names gives the "
        "channels' order, and DICOM values are rescaled, with padding black. Otherwise, and for MR "
        "and X-ray, a DICOM file's first window makes it 8-bit. MONOCHROME1 is inverted. "
        "A stack of auto means a z-stack's maximum.",
        # The side of the windows that it learnt from, and at what power slides were read.
        "tiling": asdict(bundle.tiling) if bundle.tiling else None,
        "bands": bundle.bands.model_dump(include=_OF_BANDS),
        "mean": mean,
        "std": std,
    }


def linear_head(classifier: Classifier) -> tuple[Tensor, Tensor]:
    """A weight and a bias. Their logits are ours times the length of the centred features."""
    return classifier.weight, -classifier.weight @ classifier.mean


def trial_images(bundle: Bundle, count: int, size: int | None = None) -> Tensor:
    """Smooth, random images [count, C, S, S] in 0..1."""
    generator = torch.Generator().manual_seed(count)
    coarse = torch.rand(count, bundle.encoder.channels, 6, 6, generator=generator)
    return F.interpolate(coarse, size or bundle.image_size, mode="bicubic").clamp(0, 1)


def difference(exported: Tensor, original: Tensor) -> float:
    """The largest, if it is small enough."""
    gap = float((exported - original).abs().max()) if exported.shape == original.shape else 1e9
    if not gap <= _TOLERANCE * max(1, float(original.abs().max())):
        raise FewlabelError(
            f"The export differs from the original by {gap:.2g}, so it was not written. "
            "Try another --format."
        )
    return gap


def head_difference(logits: Tensor, features: Tensor, classifier: Classifier) -> float:
    lengths = (features - classifier.mean).norm(dim=1, keepdim=True)
    return difference((logits / lengths).softmax(dim=1), classifier.probabilities(features))
