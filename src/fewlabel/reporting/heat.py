"""Where in an image a model found its answer: gradient times activation, at its last grid."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fewlabel.models.bundle import Classifier
from fewlabel.models.encoder import Encoder
from fewlabel.models.vit import Block, ViT

_BRIGHTEST = 0.96  # a ViT has a few huge patches, beside which all others would be dark


@torch.enable_grad()
def heat_map(encoder: Encoder, classifier: Classifier, image: Tensor) -> Tensor | None:
    """What each cell [rows, columns] of a normalised `image` [C, S, S] adds to its top class, 0..1.

    None for a backbone with no grid of activations.
    """
    if isinstance(encoder, ViT):
        # A learnt last block may read the class token alone, and then the one before it tells.
        layers: list[nn.Module] = [b.norm1 for b in encoder.blocks[-2:] if isinstance(b, Block)]
    else:
        layers = [module for module in encoder.modules() if not any(module.children())]
    outputs: list[object] = []
    hooks = [layer.register_forward_hook(lambda *call: outputs.append(call[2])) for layer in layers]
    try:
        features = encoder(image[None].clone().requires_grad_()).cpu()
    finally:
        for hook in hooks:
            hook.remove()
    contrast = replace(classifier, weight=classifier.weight - classifier.weight.mean(dim=0))
    score = contrast.logits(features).max()
    for output in reversed(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            if _by_cell(output, encoder) is None:
                continue
            (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
            cells = None if gradient is None else _by_cell(gradient * output.detach(), encoder)
            if cells is not None and cells.any():
                # Centred features make a cell's share meaningful only beside the others'.
                cells = (cells - cells.median()).clamp(min=0)
                top = cells.quantile(_BRIGHTEST, interpolation="higher")
                return (cells / top.clamp(min=1e-30)).clamp(max=1).cpu()
    return None


def _by_cell(values: Tensor, encoder: Encoder) -> Tensor | None:
    """One image's activations, summed over their channels."""
    if isinstance(encoder, ViT):
        patches = values[0, 1 + encoder.spec.registers :].sum(dim=1)
        return patches.view(-1, round(len(patches) ** 0.5))
    if values.ndim != 4 or len(values) != 1:
        return None
    cells = values[0].sum(dim=0 if values.shape[2] == values.shape[3] else 2)
    return cells if cells.shape[0] == cells.shape[1] > 1 else None
