"""Where in an image a model found its answer."""

import threading

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fewlabel.losses.numerics import full_precision
from fewlabel.models.classifier import Classifier
from fewlabel.models.encoder import Encoder

_BRIGHTEST = 0.96  # a ViT has a few huge patches, beside which all others would be dark
_FEWEST_CELLS = 4  # along a side; a coarser grid is used only if there is no finer one


def with_evidence(
    encoder: Encoder, classifier: Classifier, images: Tensor, name: str | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The features of normalised `images` [B, C, S, S], and what each cell says of this class.

    In a map [rows, columns], one or more is a clear sign. With no `name`, it is of the image's
    answer. It is None for a backbone with no grid of activations.
    """
    if not classifier.relies_on_patterns(encoder.pattern_count):
        found = [_gradient_times_activation(encoder, classifier, each, name) for each in images]
        return torch.cat([features for features, _ in found]), [heat for _, heat in found]
    with torch.no_grad():
        features, patterns = encoder.with_patterns(images)
    assert patterns is not None
    features, patterns = features.float().cpu(), patterns.cpu()
    return features, [*classifier.heat(patterns, _numbers(classifier, features, name))]


def heat_map(encoder: Encoder, classifier: Classifier, image: Tensor, name: str) -> Tensor | None:
    """One image's evidence, in 0..1."""
    (evidence,) = with_evidence(encoder, classifier, image[None], name)[1]
    return None if evidence is None else evidence.clamp(max=1)


def spread_over(picture: Image.Image, heat: Tensor, crop: float | None) -> Tensor:
    """The heat [H, W] of each pixel. It is nil outside a model's central square."""
    width, height = picture.size
    seen = (max(1, round(crop * min(picture.size))),) * 2 if crop else (height, width)
    top, left = (height - seen[0]) // 2, (width - seen[1]) // 2
    smooth = F.interpolate(heat[None, None], seen, mode="bicubic")[0, 0]
    return F.pad(smooth, (left, width - seen[1] - left, top, height - seen[0] - top))


def lit(image: Image.Image, heat: Tensor) -> Image.Image:
    """The image in grey, glowing where the `heat` [rows, columns] is near one."""
    smooth = Image.fromarray(heat.sqrt().numpy()).resize(image.size, Image.Resampling.BICUBIC)
    strength = np.asarray(smooth).clip(0, 1)[..., None]
    grey = 0.7 * np.asarray(image.convert("L"))[..., None]
    glow = np.array([255, 40, 0]) + strength**3 * np.array([0, 200, 40])
    return Image.fromarray((grey + 0.8 * strength * (glow - grey)).astype(np.uint8))


def _numbers(classifier: Classifier, features: Tensor, name: str | None) -> Tensor:
    if name:
        return torch.full([len(features)], classifier.classes.index(name))
    with full_precision(features):
        return classifier.chosen(classifier.probabilities(features))


@torch.enable_grad()
def _gradient_times_activation(
    encoder: Encoder, classifier: Classifier, image: Tensor, name: str | None
) -> tuple[Tensor, Tensor | None]:
    """The features [1, D], and the map at the backbone's last grid."""
    layers, shape = encoder.heat_layers(), encoder.shape(image.shape[-1])
    patch_size = (encoder.members[0][1] if encoder.members else encoder).patch_size
    outputs, thread = list[object](), threading.get_ident()

    def keep(_layer: object, _inputs: object, output: object) -> None:
        if threading.get_ident() == thread:  # on the labelling page, others use this encoder too
            outputs.append(output)

    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        features = encoder(image[None].clone().requires_grad_()).float().cpu()
    finally:
        for hook in hooks:
            hook.remove()
    with full_precision(features):
        score = classifier.evidence(features)[0, _numbers(classifier, features, name)[0]]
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
        cells = _sum_by_cell(gradient.float() * output.detach(), shape, patch_size)
        if cells is not None and cells.any():
            # Centred features make a cell's share meaningful only beside the others'.
            cells = (cells - cells.median()).clamp(min=0)
            top = cells.quantile(_BRIGHTEST, interpolation="higher")
            return features.detach(), (cells / top.clamp(min=1e-30)).cpu()
    return features.detach(), None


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
