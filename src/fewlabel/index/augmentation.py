"""Choosing augmentations by how the start sees the labelled images when they are changed."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from fewlabel.classify.retrieval import memberships, retrieval_map
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.extract import encoder_inputs, prepared_encoder
from fewlabel.features.store import FeatureStore
from fewlabel.index.backbones import Start
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import Flat
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say

_SIZE, _IMAGES = 112, 60
_UPRIGHT = 0.015  # the share of a flip's effect that all the images have in common
_LOST_IN_A_MIRROR, _LOST_IN_GREY = 0.7, 0.6  # what is left of the classes' retrieval score
_BACKGROUND = 0.4  # the share of pixels at an image's usual level; a texture has an eighth


def small_sample(labelled: Labelled) -> Labelled:
    """Labels of a few classes, if there are many, so that each image has classmates to find."""
    classes = {name for name, _ in Counter(labelled.counts()).most_common(_IMAGES // 4)}
    names = list(labelled.interleaved().labels)
    own = labelled.classes_of(names)
    names = [name for name, has in zip(names, own, strict=True) if classes & {*has} or not has]
    return labelled.only(names[:_IMAGES])


def chosen_augmentations(start: Start, labelled: Labelled, store: FeatureStore) -> Flat:
    """The recipe keys of the presets that suit the labelled images."""
    size = max((size for size in start.ladder if size <= _SIZE), default=start.ladder[0])
    sample = small_sample(labelled)
    bundle = start.at(size)
    # Read in floats, like the augmented images, or 8-bit rounding would count as their effect.
    plain = store.exact().read(bundle, sample.images).features
    chosen = choose_presets(measure_changes(bundle, sample, plain, store.hardware))
    say(f"Using --augment {' '.join(chosen)}: {'; '.join(chosen.values())}.")
    return preset_keys(list(chosen))


@on_first
@torch.no_grad()
def measure_changes(
    start: Bundle, labelled: Labelled, plain: Tensor, hardware: Hardware
) -> dict[str, float]:
    """How flips and grey change the features of the images, whose own are `plain` [N, D]."""
    encoder = prepared_encoder(start, hardware)
    batches = list(encoder_inputs(start, labelled.images, hardware, {}))
    names = [name for batch, _ in batches for name in batch]
    labels, groups = labelled.classes_of(names), labelled.related(names)

    def features(change: Callable[[Tensor], Tensor]) -> Tensor:
        with hardware.autocast():
            return torch.cat([encoder(change(pixels)).float().cpu() for _, pixels in batches])

    mirrored = features(lambda pixels: pixels.flip(3))
    grey = features(lambda pixels: pixels.mean(dim=1, keepdim=True).expand_as(pixels))
    # If images have no right way up, a flip moves each in a direction of its own.
    moves = unit(features(lambda pixels: pixels.flip(2)) - plain)
    shared = (moves @ moves.T).fill_diagonal_(0).sum() / (len(moves) * (len(moves) - 1))
    chance, whole = float(memberships(labels).double().mean()), retrieval_map(plain, labels, groups)

    def kept(score: float | None) -> float:
        if whole is None or score is None or whole < chance + 0.2 * (1 - chance):
            return 1.0  # the start tells too little to judge by
        return (score - chance) / (whole - chance)

    levels = torch.cat([pixels.mean(dim=1).flatten(1).cpu() for _, pixels in batches])
    flat = (levels - levels.median(dim=1, keepdim=True).values).abs() < 0.15 * levels.std(
        1, keepdim=True
    )
    return {
        "upright": float(shared),
        "mirror": kept(retrieval_map(plain, labels, groups, queries=mirrored)),
        "grey": kept(retrieval_map(grey, labels, groups)),
        "background": float(flat.float().mean(dim=1).median()),
    }


def choose_presets(found: dict[str, float]) -> dict[str, str]:
    """The presets, each with its reason."""
    if found["mirror"] < _LOST_IN_A_MIRROR:
        chosen = {"unmirrored": "a mirror changes the class"}
    elif found["upright"] > _UPRIGHT:
        chosen = {"photo": "the images have a right way up"}
    elif found["background"] > _BACKGROUND:
        chosen = {"microscopy": "no right way up, and objects on a plain background"}
    else:
        chosen = {"overhead": "the images have no right way up"}
    if found["grey"] < _LOST_IN_GREY:
        chosen["colour"] = "the classes differ by colour"
    return chosen
