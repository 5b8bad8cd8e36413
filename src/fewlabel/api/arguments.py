"""From the forms that callers give to the ones that jobs take."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fewlabel.budget import parse_duration
from fewlabel.files import require_new_file

Item = TypeVar("Item")


def as_path(path: str | Path) -> Path:
    return Path(path).expanduser()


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
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def as_seconds(save_every: str | float | None) -> float | None:
    return None if save_every is None else parse_duration(save_every, option="--save-every")
