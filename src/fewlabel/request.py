"""What the user asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewlabel.budget import Length
from fewlabel.errors import InputError, some_of

DEFAULT_START = "facebook/dinov2-small"
PROTOCOLS = ("lowshot", "knn", "linear", "finetune", "partial", "transfer")


@dataclass(frozen=True, kw_only=True)
class Request:
    """A run that learns from images."""

    command: str
    images: Path
    labels: Path | None
    test: Path | None
    out: Path | None  # None for a dry run
    length: Length
    init: str | None  # None: from scratch; "auto": likewise if the recipe has an architecture
    method: str | None
    recipe: str | None
    overrides: Mapping[str, Any]
    seed: int
    device: str
    precision: str
    eval_every: int | None = None

    def __post_init__(self) -> None:
        require_seed(self.seed)
        if self.eval_every is not None and self.eval_every < 1:
            raise InputError("--eval-every counts steps. Give 1 or more.")
        if self.eval_every and not self.labels:
            raise InputError("--eval-every measures k-NN accuracy, so it needs --labels.")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A protocol, and the subsets of the labels to try it on. None takes the protocol's default."""

    protocol: str = "lowshot"
    shots: Sequence[int] = ()
    percent: Sequence[float] = ()
    subsets: Sequence[Path] = ()
    draws: int | None = None
    epochs: int | None = None
    passes: int | None = None
    learning_rates: Sequence[float] = ()
    image_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_seed(self.seed)
        if self.protocol not in PROTOCOLS:
            raise InputError(
                f"There is no protocol {self.protocol!r}. Use one of {some_of(PROTOCOLS, limit=9)}."
            )
        counts = {"--draws": [self.draws], "--epochs": [self.epochs], "--passes": [self.passes]}
        for option, values in {"--shots": self.shots, **counts}.items():
            if any(value is not None and value < 1 for value in values):
                raise InputError(f"{option} is a count. Give 1 or more.")
        if not all(0 < value <= 100 for value in self.percent):
            raise InputError("--percent is a share of the labels. Give above 0, and up to 100.")
        if not all(0 < value < float("inf") for value in self.learning_rates):
            raise InputError("--learning-rate must be above 0. Try 1e-4.")
        trained = ("linear", "finetune", "partial")
        for option, given, protocols in (
            ("--epochs", self.epochs, trained),
            ("--learning-rate", self.learning_rates, trained),
            ("--passes", self.passes, trained[:1]),
        ):
            if given and self.protocol not in protocols:
                raise InputError(
                    f"{self.protocol} has no use for {option}, which is for {some_of(protocols)}. "
                    "Drop it, or change --protocol."
                )

    @property
    def validates(self) -> bool:
        """Whether a validation split has a choice to make."""
        rates = len(self.learning_rates)
        return self.protocol == "transfer" or rates > 1 or (self.protocol == "linear" and not rates)


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed {seed} is out of range. Give 0 to 2**63 - 1.")
