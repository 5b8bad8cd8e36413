"""Hashes of the pixels that a model gets, which recognise an image under any name or precision."""

import hashlib

import numpy as np

from fewlabel.data.images.origins import Embedding, Images
from fewlabel.features.extract import decoded_squares
from fewlabel.models.bundle import Bundle


def digests(bundle: Bundle, images: Images) -> dict[str, int]:
    """A 64-bit hash of each readable image, by name."""
    if bundle.encoder.takes_embeddings:
        return {n: _digest(row.image()) for n, row in images.items() if isinstance(row, Embedding)}
    return {
        name: _digest(square)
        for names, squares in decoded_squares(bundle, images, {})
        for name, square in zip(names, squares, strict=True)
    }


def _digest(values: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(values.astype("<f4").tobytes()).digest()[:8], signed=True)
