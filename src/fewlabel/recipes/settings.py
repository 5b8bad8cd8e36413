"""What a run's options come to: its start, its length and the recipes that it may learn with."""

from dataclasses import dataclass
from typing import Any

from fewlabel.data.images.kinds import Stack
from fewlabel.errors import InputError
from fewlabel.options.learning import COMPANION, DEFAULT_START, FitOptions, TrainingOptions
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import (
    BUILT_IN,
    Flat,
    Recipe,
    complete_recipe,
    flatten,
    head_recipes,
    stated_settings,
)
from fewlabel.runtime.budget import Length


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    fits: bool  # whether the run ends with a classifier, so that labels may make choices
    report: bool
    init: str | None  # None: from scratch
    further_inits: list[str]  # that are joined to it
    companion: str | None  # that is joined to it too, if it can be had
    stack: Stack | None  # None keeps the start's own
    length: Length
    recipe: Recipe
    stated: Flat  # the recipe keys that the user wrote
    # With heads, the encoders are joined, and `recipe` tunes one more in what time is left.
    heads: list[Recipe]
    tunes_because: str | None  # --steps or --set, where that rules out heads
    chooses_augmentations: bool
    recorded: dict[str, Any]  # the recipe's name and keys, as run.json keeps them


def resolve_settings(options: TrainingOptions) -> RunSettings:
    """Refuses settings that no data could make right."""
    fits, keys = isinstance(options, FitOptions), flatten(options.set or {})
    if options.image_size is not None:
        keys["image_size"] = options.image_size
    overrides = preset_keys(options.augment) | keys
    stated = stated_settings(options.recipe, overrides)
    given, further = next(iter(options.init), None), options.init[1:]
    init = None if options.has_embeddings else _starting_weights(given, stated, keys)
    recipe = complete_recipe(stated, method=options.method, from_scratch=init is None)
    length = options.length
    if recipe.epochs and not length.stated:
        length = Length.of(None, None, recipe.epochs)
    if recipe.method_settings.uses_labels:
        _require_labels_to_train_on(options)
    if recipe.learns != "encoder" and not fits:
        raise InputError(
            "Labels choose what a head or a last block reads. Use `fit`, or another recipe."
        )
    if recipe.learns == "head" and not init:
        raise InputError("A head learns on pretrained weights. Give --init a model.")

    # --steps and --set describe the tuning of the encoder, unless --recipe says otherwise.
    heads, tunes_because = [recipe] if recipe.learns == "head" else [], None
    if fits and init and not options.recipe and head_recipes(options.method, {}):
        if options.steps is not None:
            tunes_because = "--steps"
        elif keys.keys() - {"image_size"}:
            tunes_because = "--set"
        else:
            heads = head_recipes(options.method, overrides)
    if further and not heads:
        raise InputError(
            "Several --init are joined by `fit`, as it learns by default. Give one --init, or use "
            "`fit` with no --steps, --set, --recipe or baseline --method."
        )
    # A built-in recipe goes by its name, so that a run outlives a change to its values.
    built_in = options.recipe if options.recipe in BUILT_IN else None
    own = ("method", *(overrides if built_in else stated))
    has_augment_keys = any(key.startswith("augment.") for key in keys)
    return RunSettings(
        fits=fits,
        report=isinstance(options, FitOptions) and options.report,
        init=init,
        further_inits=further,
        companion=COMPANION if options.init == ["auto"] else None,
        stack=options.stack,
        length=length,
        recipe=recipe,
        stated=stated,
        heads=heads if length.trains else [],
        tunes_because=tunes_because,
        chooses_augmentations=not (options.augment or options.recipe or has_augment_keys),
        recorded={"--recipe": built_in} | {k: v for k, v in recipe.flat().items() if k in own},
    )


def _starting_weights(init: str | None, stated: Flat, keys: Flat) -> str | None:
    if init == "auto":
        return None if "architecture" in stated else DEFAULT_START
    if init and "architecture" in keys:
        raise InputError(
            "An architecture is set, but starting weights bring their own. "
            "Use --init none, or remove that key."
        )
    return init


def _require_labels_to_train_on(options: TrainingOptions) -> None:
    if isinstance(options, FitOptions):
        raise InputError(
            "The oracle neighbour trains on the labels, so `fit` could not estimate accuracy from "
            "them. Use `pretrain --labels`, then `evaluate`."
        )
    if not options.labels:
        raise InputError("nnclr.positive=oracle picks neighbours by their class. Add --labels.")
