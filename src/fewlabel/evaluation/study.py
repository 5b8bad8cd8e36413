"""A study: variants of a training run, the seeds to repeat them with, and how to score them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fewlabel.errors import InputError, some_of
from fewlabel.options.comparing import ProtocolOptions
from fewlabel.recipes.recipe import BUILT_IN, Flat, flatten
from fewlabel.runtime.config import Settings, validated
from fewlabel.runtime.files import read_toml
from fewlabel.runtime.progress import say

STUDIES = {path.stem: path for path in sorted((Path(__file__).parent / "studies").glob("*.toml"))}
_LENGTHS = ("steps", "epochs", "budget", "teraflops")


class Options(Settings):
    """The keys of a variant that are options of `pretrain`; all others are recipe keys."""

    method: str | None = None
    recipe: str | None = None
    init: str = "auto"
    steps: NonNegativeInt | None = None
    epochs: PositiveInt | None = None
    budget: str | None = None
    teraflops: PositiveFloat | None = None
    eval_every: PositiveInt | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    folder: str
    options: Options
    overrides: Flat


@dataclass(frozen=True)
class Study:
    title: str
    finding: str
    seeds: list[int]
    evaluation: ProtocolOptions
    variants: list[Variant]


class _Scoring(Settings):
    protocol: str = "lowshot"
    shots: int | None = None
    percent: float | None = None
    subset: tuple[str, ...] = ()
    draws: int | None = None
    epochs: int | None = None
    passes: int | None = None
    learning_rate: float | tuple[float, ...] = ()
    drop_path: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    image_size: int | None = None


class _Outline(Settings):
    title: str
    finding: str = ""
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0, 1, 2]  # noqa: RUF012
    variants: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]


def read_study(name: str, changes: Mapping[str, Any]) -> Study:
    """`changes` replace what the variants share, but not what a variant sets itself."""
    path = STUDIES.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no study {name!r}. Give a TOML file, or one of {some_of(STUDIES, limit=99)}."
        )
    content = {"title": path.stem} | read_toml(path)
    if "variants" not in content:
        raise InputError(f"{path} has no variants. Add a table such as [variants.NAME] for each.")
    variants = content.pop("variants")
    shared = _laid_over(_with_files_beside(path, flatten(content)), flatten(changes))
    own = {key: shared.pop(key) for key in ("title", "finding", "seeds") if key in shared}
    outline = validated(_Outline, own | {"variants": variants}, subject="Study key")
    _say_overruled(flatten(changes), outline)
    keys = [key for key in shared if key.startswith("evaluate.")]
    scoring = {key.removeprefix("evaluate."): shared.pop(key) for key in keys}
    return Study(
        outline.title,
        " ".join(outline.finding.split()),
        list(dict.fromkeys(outline.seeds)),
        _evaluation(validated(_Scoring, scoring, subject="Study key", prefix="evaluate"), path),
        _variants(outline, shared, path),
    )


def _variants(outline: _Outline, shared: Flat, path: Path) -> list[Variant]:
    variants: dict[str, Variant] = {}
    for name, own in outline.variants.items():
        flat = _laid_over(shared, _with_files_beside(path, flatten(own)))
        stated = {key: flat.pop(key) for key in Options.model_fields if key in flat}
        if "method" in own and "recipe" not in own:
            flat["method"] = own["method"]  # in place of the shared recipe's
        if len(lengths := [key for key in _LENGTHS if key in stated]) > 1:
            raise InputError(f"{' and '.join(lengths)} each set the length of {name!r}. Keep one.")
        folder = "-".join(re.findall(r"\w+", name.casefold()))[:60] or "variant"
        if folder in variants:
            raise InputError(
                f"The variants {variants[folder].name!r} and {name!r} would share the folder "
                f"{folder!r}. Rename one."
            )
        options = validated(Options, stated, subject=f"In the variant {name!r}, the key")
        variants[folder] = Variant(name, folder, options, flat)
    return list(variants.values())


def _laid_over(below: Flat, above: Flat) -> Flat:
    """A length of any kind replaces one of any other."""
    replaced = _LENGTHS if above.keys() & _LENGTHS else ()
    return {key: value for key, value in below.items() if key not in replaced} | above


def _with_files_beside(study: Path, flat: Flat) -> Flat:
    recipe, init, files = flat.get("recipe"), flat.get("init"), {}
    if isinstance(recipe, str) and recipe not in BUILT_IN:
        files["recipe"] = str(study.parent / recipe)
    if isinstance(init, str) and init not in ("auto", "none") and (study.parent / init).exists():
        files["init"] = str(study.parent / init)
    return flat | files


def _say_overruled(changes: Flat, outline: _Outline) -> None:
    asked = {*changes, *(_LENGTHS if changes.keys() & _LENGTHS else ())}
    for name, own in outline.variants.items():
        if own.get("steps") != 0 and (kept := sorted(asked & flatten(own).keys())):
            say(f"The variant {name!r} keeps its own {' and '.join(kept)}, whatever the options.")


def _evaluation(scoring: _Scoring, study: Path) -> ProtocolOptions:
    chosen = [scoring.shots is not None, scoring.percent is not None, bool(scoring.subset)]
    if sum(chosen) > 1:
        raise InputError("A study has one score. Keep one of shots, percent and subset.")
    usual_shots = [5] if scoring.protocol == "lowshot" and not any(chosen) else []
    rates = scoring.learning_rate
    return ProtocolOptions(
        protocol=scoring.protocol,
        shots=usual_shots if scoring.shots is None else [scoring.shots],
        percent=[] if scoring.percent is None else [scoring.percent],
        subset=[study.parent / file for file in scoring.subset],
        draws=scoring.draws,
        epochs=scoring.epochs,
        passes=scoring.passes,
        learning_rate=rates if isinstance(rates, tuple) else [rates],
        drop_path=scoring.drop_path,
        mixup=scoring.mixup,
        cutmix=scoring.cutmix,
        image_size=scoring.image_size,
    )
