"""What a run's options come to: its start, its length and its recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewlabel.data.images.kinds import Stack
from fewlabel.data.images.origins import Collection
from fewlabel.errors import InputError
from fewlabel.options.learning import DEFAULT_START, FitOptions, TrainingOptions
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import (
    BUILT_IN,
    Flat,
    Recipe,
    complete_recipe,
    flatten,
    stated_settings,
)
from fewlabel.runtime.budget import Length
from fewlabel.runtime.run_files import RUN_RECORD

_INDEX_RECIPE = "from-index"
_MOST_VIEWS = 7


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    init: str | None  # None: from scratch
    further_inits: list[str]  # that are joined to it
    is_default_init: bool
    may_add_encoder: bool  # a larger one, if the budget allows
    stack: Stack | None  # None keeps the start's own
    seed: int
    length: Length
    recipe: Recipe
    stated: Flat  # the recipe keys that the user wrote
    must_tune: bool  # whether the user asked for training. Otherwise it is done where it pays.
    makes_index: bool  # or else it ends with the tuned encoder
    chooses_augmentations: bool
    recorded: dict[str, Any]  # the recipe's name and keys, as run.json keeps them
    most_views: int = _MOST_VIEWS  # of each image, for the whitening


def resolve_settings(options: TrainingOptions) -> RunSettings:
    """Refuses settings that no data could make right."""
    makes_index, keys = isinstance(options, FitOptions), flatten(options.set or {})
    is_customised = bool(options.method or options.recipe or keys)
    if options.image_size is not None:
        keys["image_size"] = options.image_size
    overrides = preset_keys(options.augment) | keys
    stated = stated_settings(options.recipe, overrides)
    given, further = next(iter(options.init), None), options.init[1:]
    init = None if options.has_embeddings else _starting_weights(given, stated, keys)
    names_method = (
        options.method or options.recipe or any(k.startswith(("msn.", "method")) for k in keys)
    )
    base = _INDEX_RECIPE if makes_index and init and not names_method else options.recipe
    recipe = complete_recipe(
        stated_settings(base, overrides), method=options.method, from_scratch=init is None
    )
    length = options.length
    if recipe.epochs and not length.stated:
        length = Length.of(None, None, recipe.epochs)
    if recipe.method_settings.uses_labels:
        _require_labels_to_train_on(options)
    if further and not makes_index:
        raise InputError("Only `fit` joins several encoders. Give one --init.")
    # A built-in recipe goes by its name, so that a run outlives a change to its values.
    built_in = options.recipe if options.recipe in BUILT_IN else None
    own = ("method", *(overrides if built_in else stated))
    has_augment_keys = any(key.startswith("augment.") for key in overrides)
    return RunSettings(
        init=init,
        further_inits=further,
        is_default_init=options.init == ["auto"],
        may_add_encoder=options.init == ["auto"] and bool(init) and recipe.image_size is None,
        stack=options.stack,
        seed=options.seed,
        length=length,
        recipe=recipe,
        stated=stated,
        must_tune=is_customised or not (makes_index and init and length.timed),
        makes_index=makes_index,
        chooses_augmentations=bool(
            makes_index and init and not (options.recipe or has_augment_keys)
        ),
        recorded={"--recipe": built_in} | {k: v for k, v in recipe.flat().items() if k in own},
    )


def settings_for(model: str, images: Collection, *, stack: Stack | None, seed: int) -> RunSettings:
    """The settings of the `fit` that follows labelling with this MODEL, so that it finds the index.

    The default backbone stands for the default encoders, and a run's model is not adapted again.
    """
    is_run = Path(model, RUN_RECORD).expanduser().exists()
    if model.lower() == "none":
        model, is_run, stack = DEFAULT_START, False, None
    init = "auto" if model == DEFAULT_START else model
    steps = 0 if is_run else None
    return resolve_settings(
        FitOptions(images, {}, Path(), init=init, steps=steps, stack=stack, seed=seed)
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
