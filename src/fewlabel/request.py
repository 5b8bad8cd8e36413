"""What the user asked of `fit` or `pretrain`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewlabel.budget import Length
from fewlabel.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Request:
    command: str
    images: Path
    labels: Path | None
    test: Path | None
    out: Path
    length: Length
    init: str | None  # None: from scratch
    method: str | None
    recipe: str | None
    overrides: Mapping[str, Any]
    seed: int
    device: str
    precision: str

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise InputError(f"--seed {self.seed} is out of range. Give 0 to 2**63 - 1.")
