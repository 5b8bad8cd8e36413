"""What the user asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from fewlabel.data.images.origins import Collection, InMemory
from fewlabel.data.labels.columns import USUAL_COLUMNS, Columns
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.budget import Length

DEFAULT_START = "facebook/dinov2-small"
PROTOCOLS = ("lowshot", "knn", "linear", "finetune", "partial", "transfer")
EXPORT_FORMATS = ("onnx", "timm", "transformers")
LOGGERS = ("tensorboard", "wandb")

ClassWeights = Literal["balanced"] | Mapping[str, float] | None


@dataclass(frozen=True, kw_only=True)
class Conduct:
    """How a run is carried out. Any of it may change when the run is resumed."""

    device: str
    precision: str
    micro_batch: int | None = None
    checkpoint_activations: bool = False
    save_every: float | None = None  # seconds
    loggers: Sequence[str] = ()
    finish_collapsed: bool = False

    def __post_init__(self) -> None:
        if self.micro_batch is not None and self.micro_batch < 1:
            raise InputError("--micro-batch counts images. Give 1 or more.")
        for name in self.loggers:
            if name not in LOGGERS:
                raise InputError(f"There is no --logger {name!r}. Use one of {some_of(LOGGERS)}.")
            if not find_spec(name):
                raise InputError(
                    f"--logger {name} needs a package that is missing. Run: pip install {name}"
                )


@dataclass(frozen=True, kw_only=True)
class Request:
    """A run that learns from images."""

    command: str
    images: Collection
    labels: Path | InMemory | None
    test: Path | None
    out: Path | None  # None for a dry run
    length: Length
    init: str | None  # None: from scratch; "auto": likewise if the recipe has an architecture
    method: str | None
    recipe: str | None
    overrides: Mapping[str, Any]
    seed: int
    conduct: Conduct
    eval_every: int | None = None
    class_weights: ClassWeights = None
    bands: Sequence[int] = ()
    columns: Columns = USUAL_COLUMNS
    presets: Sequence[str] = ()  # of augmentations; with none, `fit` chooses
    report: bool = False

    def __post_init__(self) -> None:
        require_seed(self.seed)
        if self.eval_every is not None and self.eval_every < 1:
            raise InputError("--eval-every counts steps. Give 1 or more.")
        if self.eval_every and not self.labels:
            raise InputError("--eval-every measures k-NN accuracy, so it needs --labels.")
        if isinstance(self.class_weights, Mapping):
            usable = all(0 < weight < float("inf") for weight in self.class_weights.values())
        else:
            usable = self.class_weights in (None, "balanced")
        if not usable:
            raise InputError("Give --class-weights balanced, or CLASS=WEIGHT with weights above 0.")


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
    bands: Sequence[int] = ()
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
