"""Where in an image a model found its answer: gradient times activation, at its last grid."""

import torch
from torch import Tensor

from fewlabel.models.classifier import Classifier
from fewlabel.models.encoder import Encoder

_BRIGHTEST = 0.96  # a ViT has a few huge patches, beside which all others would be dark
_FEWEST_CELLS = 4  # along a side; a coarser grid is used only if there is no finer one


@torch.enable_grad()
def heat_map(encoder: Encoder, classifier: Classifier, image: Tensor, name: str) -> Tensor | None:
    """What each cell [rows, columns] of a normalised `image` [C, S, S] adds to this class, 0..1.

    None for a backbone with no grid of activations.
    """
    layers = encoder.heat_layers()
    outputs: list[object] = []
    hooks = [layer.register_forward_hook(lambda *call: outputs.append(call[2])) for layer in layers]
    try:
        features = encoder(image[None].clone().requires_grad_()).cpu()
    finally:
        for hook in hooks:
            hook.remove()
    score = classifier.evidence(features)[0, classifier.classes.index(name)]
    grids = [
        (output, len(cells))
        for output in reversed(outputs)
        if isinstance(output, Tensor) and output.requires_grad
        if (cells := encoder.sum_by_cell(output)) is not None
    ]
    for output, _ in sorted(grids, key=lambda grid: grid[1] < _FEWEST_CELLS):
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
        cells = None if gradient is None else encoder.sum_by_cell(gradient * output.detach())
        if cells is not None and cells.any():
            # Centred features make a cell's share meaningful only beside the others'.
            cells = (cells - cells.median()).clamp(min=0)
            top = cells.quantile(_BRIGHTEST, interpolation="higher")
            return (cells / top.clamp(min=1e-30)).clamp(max=1).cpu()
    return None
