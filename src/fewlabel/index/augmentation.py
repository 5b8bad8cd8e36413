"""Choosing augmentations, without labels, by how the backbone sees the images turned over."""

import torch

from fewlabel.data.images.origins import Images
from fewlabel.data.scan import first
from fewlabel.features.extract import encoder_inputs, prepared_encoder
from fewlabel.features.store import FeatureStore
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.runtime.process_group import on_first

_IMAGES = 48
_UPRIGHT = 0.015  # the share of a flip's effect that all the images have in common
_BACKGROUND = 0.4  # the share of pixels at an image's usual level; a texture has an eighth


@on_first
@torch.no_grad()
def choose_preset(
    model: Bundle, output_width: int, images: Images, store: FeatureStore
) -> tuple[str, str]:
    """A preset of `--augment`, and the reason. The model's first features are its backbone's."""
    hardware = store.hardware_for(model)
    encoder, moves, backgrounds = prepared_encoder(model, hardware), [], []
    for _, pixels in encoder_inputs(model, first(images, _IMAGES), hardware, {}):
        with hardware.autocast():
            moves.append((encoder(pixels.flip(2)) - encoder(pixels))[:, :output_width].cpu())
        levels = pixels.mean(dim=1).flatten(1).cpu()
        apart = (levels - levels.median(dim=1, keepdim=True).values).abs()
        backgrounds.append((apart < 0.15 * levels.std(dim=1, keepdim=True)).float().mean(dim=1))
    if sum(map(len, moves)) < 2:
        return "unmirrored", "the images are too few to tell whether they have a right way up"
    # If images have no right way up, a flip moves each in a direction of its own.
    directions = unit(torch.cat(moves))
    pairs = len(directions) * (len(directions) - 1)
    if (directions @ directions.T).fill_diagonal_(0).sum() / pairs > _UPRIGHT:
        return "unmirrored", "the images have a right way up, so left and right may matter too"
    if torch.cat(backgrounds).median() > _BACKGROUND:
        return "microscopy", "the images have no right way up, and a plain background"
    return "overhead", "the images have no right way up"
