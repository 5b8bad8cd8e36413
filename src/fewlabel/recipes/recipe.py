"""A recipe: every setting of a training run, from TOML and `--set`."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt, SerializeAsAny

from fewlabel.augment.views import Augmentation
from fewlabel.errors import InputError, some_of
from fewlabel.methods import METHODS
from fewlabel.methods.base import Method, MethodSettings, Setup
from fewlabel.methods.equivariant import Equivariant
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.config import Fraction, Settings, validated
from fewlabel.runtime.files import read_toml
from fewlabel.train.optimizer import OptimizerSettings

DEFAULT_METHOD = "msn"
BUILT_IN = {
    path.stem: path
    for folder in ("short", "papers", "bench")
    for path in sorted((Path(__file__).parent / folder).glob("[!_]*.toml"))
}

# Settings by dotted key, such as {"optimizer.learning_rate": 0.001}.
Flat = dict[str, Any]


class Recipe(Settings):
    method: str
    architecture: str = "convnet"  # only with --init none
    image_size: Annotated[int, Field(ge=8, le=4096)] | None = None  # None: chosen for the run
    batch_size: Annotated[int, Field(ge=2)] | None = None  # None: chosen for the run
    epochs: PositiveInt | None = None  # the run's length, unless the command gives one
    max_epochs: PositiveInt = 800  # a time budget is not spent beyond this
    enough_images: PositiveInt = 1_000_000  # images grow only if the budget still covers this many
    frozen_fraction: Fraction = 0.0
    equivariance: NonNegativeFloat = 0.0  # the weight of a head that tells a view's orientation
    unsourced: tuple[str, ...] = ()  # keys or tables whose values we found in no publication
    augment: Augmentation = Augmentation()
    optimizer: OptimizerSettings = OptimizerSettings()
    method_settings: SerializeAsAny[MethodSettings]  # the table that is named after the method

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        method = self.method_settings.build(encoder, setup)
        return Equivariant(method, self.equivariance, setup) if self.equivariance else method

    def flat(self) -> Flat:
        tables = self.model_dump(mode="json")
        tables[self.method] = tables.pop("method_settings")
        return flatten(tables)


def flatten(tables: Mapping[str, Any]) -> Flat:
    flat: Flat = {}
    for key, value in tables.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": entry for inner, entry in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def stated_settings(name: str | None, overrides: Mapping[str, Any]) -> Flat:
    """What the user wrote: the named recipe, with `overrides` laid over it."""
    return (_read(name) if name else {}) | flatten(overrides)


def complete_recipe(stated: Flat, *, method: str | None, from_scratch: bool) -> Recipe:
    """Fill in the rest from the usual recipe for this method and start, unless it extends none."""
    chosen = method or stated.get("method", DEFAULT_METHOD)
    if not isinstance(chosen, str) or chosen not in METHODS:
        raise InputError(f"Unknown method {chosen!r}. Use one of {some_of(METHODS, limit=99)}.")
    if stated.get("method", chosen) != chosen:
        raise InputError(
            f"The recipe is for {stated['method']!r}, but --method is {chosen!r}. Drop one of them."
        )
    usual = f"{chosen}-{'scratch' if from_scratch else 'adapt'}"
    flat = ({} if stated.get("extends") == "none" else _read(usual)) | stated | {"method": chosen}
    if flat.pop("extends") != "none":
        raise InputError("'extends' belongs in a recipe file. Name the recipe with --recipe.")
    return recipe_from(flat)


def recipe_from(flat: Flat) -> Recipe:
    method = flat["method"]
    known = Recipe(method=method, method_settings=METHODS[method]()).flat()
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
            hint = f"Did you mean {close[0]!r}?" if close else f"Use {some_of(known, limit=99)}."
            raise InputError(f"Unknown recipe key {key!r} for method {method!r}. {hint}")
        table, _, field = key.rpartition(".")
        (tables.setdefault(table, {}) if table else tables)[field] = value
    own = validated(METHODS[method], tables.pop(method, {}), subject="Recipe key", prefix=method)
    return validated(Recipe, tables | {"method_settings": own}, subject="Recipe key")


def with_keys(recipe: Recipe, keys: Flat) -> Recipe:
    return recipe_from(recipe.flat() | keys)


def _read(name: str, *, beside: Path = Path(), above: tuple[Path, ...] = ()) -> Flat:
    path = BUILT_IN.get(name) or (beside / name).resolve()
    if not path.is_file():
        raise InputError(
            f"There is no recipe {name!r}. Give a TOML file, or one of "
            f"{some_of(BUILT_IN, limit=99)}."
        )
    if path in above:
        raise InputError(f"The recipe {name} extends itself. Remove its 'extends' line.")
    flat = flatten(read_toml(path))
    if flat.get("extends", "none") == "none":
        return flat
    return _read(str(flat.pop("extends")), beside=path.parent, above=(*above, path)) | flat
