"""Where in an image a model found its answer."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewlabel.models.classifier import Classifier
from fewlabel.models.encoder import Encoder

_BRIGHTEST = 0.96  # a ViT has a few huge patches, beside which all others would be dark
_FEWEST_CELLS = 4  # along a side; a coarser grid is used only if there is no finer one


def evidence_map(
    encoder: Encoder, classifier: Classifier, image: Tensor, name: str | None
) -> Tensor | None:
    """What each cell [rows, columns] of a normalised `image` [C, S, S] says of this class.

    One or more is a clear sign. With no `name`, it is of the likeliest class. None for a backbone
    with no grid of activations.
    """
    if not classifier.relies_on_patterns(encoder.pattern_count):
        return _gradient_times_activation(encoder, classifier, image, name)
    with torch.no_grad():
        features, patterns = encoder.with_patterns(image[None])
    assert patterns is not None
    number = _number(classifier, features.cpu(), name)
    return classifier.heat(patterns.cpu(), torch.tensor([number]))[0]


def heat_map(encoder: Encoder, classifier: Classifier, image: Tensor, name: str) -> Tensor | None:
    """The evidence, in 0..1."""
    evidence = evidence_map(encoder, classifier, image, name)
    return None if evidence is None else evidence.clamp(max=1)


def lit(image: Image.Image, heat: Tensor) -> Image.Image:
    """The image in grey, glowing where the `heat` [rows, columns] is near one."""
    smooth = Image.fromarray(heat.sqrt().numpy()).resize(image.size, Image.Resampling.BICUBIC)
    strength = np.asarray(smooth).clip(0, 1)[..., None]
    grey = 0.7 * np.asarray(image.convert("L"))[..., None]
    glow = np.array([255, 40, 0]) + strength**3 * np.array([0, 200, 40])
    return Image.fromarray((grey + 0.8 * strength * (glow - grey)).astype(np.uint8))


def _number(classifier: Classifier, features: Tensor, name: str | None) -> int:
    return classifier.classes.index(name) if name else int(classifier.logits(features).argmax())


@torch.enable_grad()
def _gradient_times_activation(
    encoder: Encoder, classifier: Classifier, image: Tensor, name: str | None
) -> Tensor | None:
    """At the backbone's last grid."""
    layers, shape = encoder.heat_layers(), encoder.shape(image.shape[-1])
    patch_size = (encoder.members[0][1] if encoder.members else encoder).patch_size
    outputs: list[object] = []
    hooks = [layer.register_forward_hook(lambda *call: outputs.append(call[2])) for layer in layers]
    try:
        features = encoder(image[None].clone().requires_grad_()).cpu()
    finally:
        for hook in hooks:
            hook.remove()
    score = classifier.evidence(features)[0, _number(classifier, features, name)]
    grids = [
        (output, max(cells.shape))
        for output in reversed(outputs)
        if isinstance(output, Tensor) and output.requires_grad
        if (cells := _sum_by_cell(output, shape, patch_size)) is not None
    ]
    for output, _ in sorted(grids, key=lambda grid: grid[1] < _FEWEST_CELLS):
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True, allow_unused=True)
        if gradient is None:
            continue
        cells = _sum_by_cell(gradient * output.detach(), shape, patch_size)
        if cells is not None and cells.any():
            # Centred features make a cell's share meaningful only beside the others'.
            cells = (cells - cells.median()).clamp(min=0)
            top = cells.quantile(_BRIGHTEST, interpolation="higher")
            return (cells / top.clamp(min=1e-30)).cpu()
    return None


def _sum_by_cell(values: Tensor, shape: tuple[int, int], patch_size: int) -> Tensor | None:
    """One image's output of a layer as a grid [rows, columns], or None if it has none."""
    height, width = shape
    if len(values) == 1 and values.ndim == 3 and patch_size > 1:  # the patches' tokens come last
        rows, columns = height // patch_size, width // patch_size
        return values[0, -rows * columns :].sum(dim=1).view(rows, columns)
    if len(values) != 1 or values.ndim != 4:
        return None
    for channels in (0, 2):
        cells = values[0].sum(dim=channels)
        rows, columns = cells.shape
        if cells.numel() > 1 and abs(rows * width - columns * height) < max(shape):
            return cells
    return None
