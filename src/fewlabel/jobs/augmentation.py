"""Choosing augmentations by how the start sees the labelled images when they are changed."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from fewlabel.classify.estimate import retrieval_map
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.extract import centre_crops
from fewlabel.jobs.run import Run
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import Bundle
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import Recipe, recipe_from
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import say

_SIZE, _IMAGES = 112, 60
_UPRIGHT = 0.015  # the share of a flip's effect that all the images have in common
_LOST_IN_A_MIRROR, _LOST_IN_GREY = 0.7, 0.6  # what is left of the classes' separation
_BACKGROUND = 0.4  # the share of pixels at an image's usual level; a texture has an eighth


def with_suited_views(recipe: Recipe, run: Run, labelled: Labelled) -> Recipe:
    """The recipe with the presets that the evidence calls for, unless the user has had a say."""
    stated = run.request.presets or any(key.startswith("augment.") for key in run.overrides)
    if stated or run.request.recipe or not run.pretrained or run.folder.recorded("recipe"):
        return recipe
    size = max((size for size in run.ladder if size <= _SIZE), default=run.ladder[0])
    # Of a few classes, if there are many, so that each image has classmates to find.
    classes = {name for name, _ in Counter(labelled.counts()).most_common(_IMAGES // 3)}
    sample = labelled.only(
        [n for n, label in labelled.labels.items() if label in classes][:_IMAGES]
    )
    chosen = choose_presets(evidence(run.start_at(size), sample, run.hardware))
    say(f"Using --augment {' '.join(chosen)}: {'; '.join(chosen.values())}.")
    return recipe_from(recipe.flat() | preset_keys(list(chosen)))


@torch.no_grad()
def evidence(start: Bundle, labelled: Labelled, hardware: Hardware) -> dict[str, float]:
    encoder = start.encoder.to(hardware.device).eval()
    batches = list(centre_crops(start, labelled.images, hardware, {}))
    names = [name for batch, _ in batches for name in batch]
    labels, groups = labelled.of(names), labelled.related(names)

    def features(change: Callable[[Tensor], Tensor]) -> Tensor:
        with hardware.autocast():
            return torch.cat([encoder(change(pixels)).float().cpu() for _, pixels in batches])

    plain = features(lambda pixels: pixels)
    mirrored = features(lambda pixels: pixels.flip(3))
    grey = features(lambda pixels: pixels.mean(dim=1, keepdim=True).expand_as(pixels))
    # If images have no right way up, a flip moves each in a direction of its own.
    moves = unit(features(lambda pixels: pixels.flip(2)) - plain)
    shared = (moves @ moves.T).fill_diagonal_(0).sum() / (len(moves) * (len(moves) - 1))
    chance, whole = 1 / len(set(labels)), retrieval_map(plain, labels, groups)

    def kept(separation: float | None) -> float:
        if whole is None or separation is None or whole < chance + 0.2 * (1 - chance):
            return 1.0  # the start tells too little to judge by
        return (separation - chance) / (whole - chance)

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
