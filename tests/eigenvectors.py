"""An eigenvector's sign differs between CPUs, and a last block's weights depend on it."""

from unittest.mock import patch

import torch

_plain_eigh = torch.linalg.eigh


def _signed_eigh(matrix):
    values, vectors = _plain_eigh(matrix)
    largest = vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True))
    return torch.return_types.linalg_eigh((values, vectors * largest.sign()))


def same_signs_everywhere():
    return patch("torch.linalg.eigh", _signed_eigh)
