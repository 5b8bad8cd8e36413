"""From the forms that callers give to the ones that jobs take."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fewlabel.data.images.origins import Collection, InMemory
from fewlabel.errors import InputError
from fewlabel.request import Conduct
from fewlabel.runtime.budget import Budget, parse_duration
from fewlabel.runtime.files import require_new_file

Item = TypeVar("Item")
# A path; or an array, a list of images or paths, or a Dataset.
ImagesArgument = Any
# A path; or a label for each image, or a mapping from names to labels.
LabelsArgument = Any


def as_path(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser()


def as_images(images: Any) -> Collection:
    """Labels take the same two forms: a path, or something in memory."""
    return as_path(images) if isinstance(images, str | os.PathLike) else InMemory(images)


def as_run(run: str | Path) -> Path:
    if not as_path(run).exists():
        raise InputError(f"{run} does not exist. Give the folder that `fit` wrote.")
    return as_path(run)


def as_budget(budget: str | float | None) -> Budget:
    """Starts the clock. None is no limit."""
    return Budget(float("inf") if budget is None else parse_duration(budget), time.monotonic())


def as_start(init: str | Path | None) -> str | None:
    return None if init is None or str(init).lower() == "none" else str(init)


def as_overrides(settings: Mapping[str, Any] | None, image_size: int | None) -> dict[str, Any]:
    return {**(settings or {}), **({} if image_size is None else {"image_size": image_size})}


def as_new_file(out: str | Path | None, overwrite: bool) -> Path | None:
    if out is None:
        return None
    require_new_file(as_path(out), overwrite=overwrite)
    return as_path(out)


def as_list(value: Item | Sequence[Item] | None) -> list[Item]:
    value = getattr(value, "tolist", lambda: value)()  # NumPy's arrays are no Sequence
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def as_presets(augment: str | Sequence[str] | None) -> list[str]:
    names: list[str] = as_list(augment)
    return [name for name in names if name != "auto"]


def as_conduct(
    device: str,
    precision: str,
    micro_batch: int | None,
    checkpoint_activations: bool,
    save_every: str | float | None,
    logger: str | Sequence[str] | None,
    finish_collapsed: bool,
) -> Conduct:
    seconds = None if save_every is None else parse_duration(save_every, option="--save-every")
    return Conduct(
        device=device,
        precision=precision,
        micro_batch=micro_batch,
        checkpoint_activations=checkpoint_activations,
        save_every=seconds,
        loggers=as_list(logger),
        finish_collapsed=finish_collapsed,
    )
