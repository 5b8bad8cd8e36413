"""Bringing what earlier releases stored up to today's formats. No other module knows them.

Each function takes a file's contents in any version, and gives them in the newest.
"""

from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]

_NEVER = 1e9  # a usual value so high that its signal never counts


def model_description(content: Json) -> Json:
    """model.json. Format 4 described a second, linear classifier for exports."""
    return {key: value for key, value in content.items() if key != "imitation_agreement"}


def model_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """model.safetensors, without format 4's second classifier.

    Before format 4, an image was unfamiliar if its whitened length was over one. That is today's
    novelty detector with its other two signals switched off.
    """
    kept = {name: each for name, each in tensors.items() if not name.startswith("imitation.")}
    if "classifier.whitening" not in kept or "classifier.edge" in kept:
        return kept
    width, directions = kept["classifier.whitening"].shape
    return kept | {
        "classifier.known": torch.zeros(3, width),
        "classifier.classes": torch.zeros(1, directions),
        "classifier.usual": torch.tensor([1.0, _NEVER, _NEVER]),
        "classifier.spread": torch.ones(3),
        "classifier.edge": torch.tensor(0.0),
    }
