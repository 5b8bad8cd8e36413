"""The types of options, with the conversions from what callers give to what commands read."""

import os
import time
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated, Any, Literal, TypeVar, cast, get_args
from uuid import uuid4

from fewlabel.data.images.kinds import Stack, require_images
from fewlabel.data.images.origins import Collection, InMemory
from fewlabel.errors import InputError, some_of
from fewlabel.options.declaration import Converted
from fewlabel.runtime.budget import Budget, parse_duration
from fewlabel.runtime.launch import launch

LOGGERS = ("tensorboard", "wandb")

Item = TypeVar("Item")
ClassWeights = Literal["balanced"] | Mapping[str, float] | None


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A {type(path).__name__} was given for a path. Name a file or folder.")
    return Path(path).expanduser()


def as_optional_path(path: str | Path | None) -> Path | None:
    is_unset = path is None or (isinstance(path, str) and not path)
    return None if is_unset else as_path(cast(str, path))


def as_source(source: Any) -> Collection | None:
    if source is None or isinstance(source, InMemory):
        return source
    return as_path(source) if isinstance(source, str | os.PathLike) else InMemory(source)


def as_images(images: Any) -> Collection:
    source = as_source(images) or InMemory(None)
    require_images(source)
    return source


def as_run(run: str | Path) -> Path:
    if not (folder := as_path(run)).exists():
        raise InputError(f"{run} does not exist. Give the folder that `fit` wrote.")
    return folder


def as_run_or_temporary(out: str | Path | None) -> Path:
    if out is not None:
        return as_path(out)
    if launch().size > 1:
        raise InputError("Several processes need a folder that all of them can reach. Give out.")
    return _private_folder() / f"run-{uuid4().hex[:8]}"


@cache
def _private_folder() -> Path:
    return Path(mkdtemp(prefix="fewlabel-"))


def as_starts(init: str | Path | Sequence[str | Path] | None) -> list[str]:
    """The models' names, without repeats. From scratch there are none.

    `none` and `auto` cannot be joined, so with either the last name wins, as for other options.
    """
    names = [*map(str, as_list(init))]
    if any(name.lower() in ("none", "auto") for name in names):
        names = names[-1:]
    return [name for name in dict.fromkeys(names) if name.lower() != "none"]


def as_budget(budget: Budget | str | float | None) -> Budget:
    """Starts the clock. None is no limit."""
    if isinstance(budget, Budget):
        return budget
    return Budget(float("inf") if budget is None else parse_duration(budget), time.monotonic())


def as_interval(every: str | float | None) -> float | None:
    return None if every is None else parse_duration(every, option="--save-every")


def as_list(value: Any) -> list[Any]:
    value = getattr(value, "tolist", lambda: value)()  # NumPy's arrays are no Sequence
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def as_seed(seed: int) -> int:
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed {seed} is out of range. Give 0 to 2**63 - 1.")
    return seed


def as_loggers(loggers: list[str]) -> list[str]:
    for name in loggers:
        if name not in LOGGERS:
            raise InputError(f"There is no --logger {name!r}. Use one of {some_of(LOGGERS)}.")
        if not find_spec(name):
            raise InputError(
                f"--logger {name} needs a package that is missing. Run: pip install {name}"
            )
    return loggers


def as_projection(stack: str | None) -> Stack | None:
    if stack not in (None, *get_args(Stack)):
        raise InputError(f"--stack cannot be {stack!r}. Give first, max or mean.")
    return cast(Stack | None, stack)


def as_class_weights(weights: ClassWeights) -> ClassWeights:
    if isinstance(weights, Mapping) and all(0 < each < float("inf") for each in weights.values()):
        return dict(weights)
    if weights is None or weights == "balanced":
        return weights
    raise InputError("Give --class-weights balanced, or CLASS=WEIGHT with weights above 0.")


def as_max_miss(given: str | Mapping[str, float] | None) -> tuple[str, float] | None:
    if given is None:
        return None
    with suppress(ValueError, TypeError, AttributeError):
        ((name, rate),) = [given.rsplit("=", 1)] if isinstance(given, str) else given.items()
        if 0 < float(rate) < 1:
            return str(name), float(rate)
    raise InputError("--max-miss takes one class and a fraction. For 5% of rust, give rust=0.05.")


APath = Annotated[Converted[str | Path, Path], as_path]
OptionalPath = Annotated[Converted[str | Path | None, Path | None], as_optional_path]
Paths = Annotated[
    Converted[str | Path | Sequence[str | Path] | None, list[Path]],
    lambda paths: [as_path(path) for path in as_list(paths)],
]
RunFolder = Annotated[Converted[str | Path, Path], as_run]
RunOrTemporary = Annotated[Converted[str | Path | None, Path], as_run_or_temporary]
Name = Annotated[Converted[str | Path | None, str], str]  # of a model or a built-in, or else a path
OptionalName = Annotated[Converted[str | Path | None, str | None], lambda n: str(n) if n else None]
Starts = Annotated[Converted[str | Path | Sequence[str | Path] | None, list[str]], as_starts]
Several = Annotated[Converted[Item | Sequence[Item] | None, list[Item]], as_list]
# A path; or an array, a list or a Dataset. Labels may also be a mapping from names.
Images = Annotated[Converted[Any, Collection], as_images]
Source = Annotated[Converted[Any, Collection | None], as_source]
Presets = Annotated[Several[str], lambda kinds: [kind for kind in kinds if kind != "auto"]]
Loggers = Annotated[Several[str], as_loggers]
Weights = Annotated[Converted[ClassWeights, ClassWeights], as_class_weights]
MaxMiss = Annotated[
    Converted[str | Mapping[str, float] | None, tuple[str, float] | None], as_max_miss
]
Projection = Annotated[Converted[str | None, Stack | None], as_projection]
Seed = Annotated[Converted[int, int], as_seed]
Interval = Annotated[Converted[str | float | None, float | None], as_interval]
TimeLimit = Annotated[Converted[str | float | None, Budget], as_budget]


def parse_settings(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Read each value as TOML, or as text if it is not; `none` unsets a key."""
    settings = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write --set {assignment}=VALUE.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = None if text.lower() == "none" else text
        settings[key.strip()] = value
    return settings


def parse_bands(words: list[str] | None, *, option: str = "--bands") -> list[int]:
    try:
        return [int(number) for word in words or () for number in word.replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"Give {option} numbers, counted from 1, as in {option} 4 3 2.") from error


def parse_weights(words: list[str] | None) -> ClassWeights:
    if not words or words == ["balanced"]:
        return "balanced" if words else None
    try:
        return {name: float(weight) for name, weight in (word.rsplit("=", 1) for word in words)}
    except ValueError as error:
        raise InputError("Give --class-weights balanced, or CLASS=WEIGHT as in rust=5.") from error
