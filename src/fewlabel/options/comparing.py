"""The options of the commands that score encoders and compare ways of training them."""

from dataclasses import KW_ONLY

from fewlabel.errors import InputError, some_of
from fewlabel.options import shared, values
from fewlabel.options.declaration import Options, option

PROTOCOLS = ("lowshot", "knn", "linear", "finetune", "partial", "transfer")
_TUNING = ("finetune", "partial")
_NUMBER = r"[\d.]+(e-?\d+)?"


class ProtocolOptions(shared.ImageSizeOption, shared.BandOptions, shared.SeedOption, kw_only=True):
    """A protocol, and the subsets of the labels to try it on."""

    protocol: str = option("NAME", f"{', '.join(PROTOCOLS)}.", default="lowshot")
    shots: values.Several[int] = option(
        "N ...",
        "Labels a class: 1 2 5 for lowshot, else all.",
        count=True,
        default=None,
        several=_NUMBER,
    )
    percent: values.Several[float] = option(
        "P ...", "Percentage of each class's labels.", default=None, several=_NUMBER
    )
    subset: values.Paths = option(
        "FILE.txt ...", "Fixed lists of images to label.", default=None, several=r"[^-].*\.txt"
    )
    draws: int | None = option(
        "N", "Random draws of labels: 10 for lowshot, else 1.", default=None, count=True
    )
    epochs: int | None = option(
        "N", "100 for linear; 30 for finetune and partial.", default=None, count=True
    )
    passes: int | None = option(
        "N", "Augmented views of each image for linear: 5.", default=None, count=True
    )
    learning_rate: values.Several[float] = option(
        "RATE ...", "Of several, validation chooses one.", default=None, several=_NUMBER
    )
    drop_path: float = option("P", "Chance of skipping the last block, in tuning.", default=0.0)
    mixup: float = option("ALPHA", "Blend pairs of images in tuning; often 0.8.", default=0.0)
    cutmix: float = option("ALPHA", "Paste boxes between images in tuning; often 1.", default=0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.protocol not in PROTOCOLS:
            raise InputError(
                f"There is no protocol {self.protocol!r}. Use one of {some_of(PROTOCOLS, limit=9)}."
            )
        if not all(0 < value <= 100 for value in self.percent):
            raise InputError("--percent is a share of the labels. Give above 0, and up to 100.")
        if not all(0 < value < float("inf") for value in self.learning_rate):
            raise InputError("--learning-rate must be above 0. Try 1e-4.")
        if not 0 <= self.drop_path < 1:
            raise InputError("--drop-path is a chance, from 0 to under 1. Try 0.1.")
        if not all(0 <= alpha < float("inf") for alpha in (self.mixup, self.cutmix)):
            raise InputError("--mixup and --cutmix must be 0 or more. Try 0.8 and 1.")
        trained = ("linear", *_TUNING)
        for name, given, protocols in (
            ("--epochs", self.epochs, trained),
            ("--learning-rate", self.learning_rate, trained),
            ("--passes", self.passes, trained[:1]),
            ("--drop-path", self.drop_path, _TUNING),
            ("--mixup", self.mixup, _TUNING),
            ("--cutmix", self.cutmix, _TUNING),
        ):
            if given and self.protocol not in protocols:
                raise InputError(
                    f"{self.protocol} has no use for {name}, which is for {some_of(protocols)}. "
                    "Drop it, or change --protocol."
                )

    @property
    def validates(self) -> bool:
        """Whether a validation split has a choice to make."""
        rates = len(self.learning_rate)
        return self.protocol == "transfer" or rates > 1 or (self.protocol == "linear" and not rates)


class _Folders(Options):
    train: values.APath = option("DIR", "Class folders to train on.")
    test: values.APath = option("DIR", "Class folders to measure on.")


class EvaluateOptions(_Folders, ProtocolOptions, shared.MemoryOptions, shared.ModelArgument):
    """Score an encoder by one of the papers' protocols, on two folders of class folders."""

    _: KW_ONLY
    checkpoints: values.OptionalPath = option(
        "DIR", "For finetune and partial, so that the same command resumes.", default=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.checkpoints and self.protocol not in _TUNING:
            raise InputError(
                f"{self.protocol} has no use for --checkpoints, which is for {some_of(_TUNING)}. "
                "Drop it, or change --protocol."
            )


class _StudyArgument(Options):
    study: values.Name = option("STUDY", "A built-in study or a TOML file.", argument=True)


class AblateOptions(
    _Folders, shared.RecipeOptions, shared.EpochsOption, shared.MemoryOptions, _StudyArgument
):
    """Train and score each variant of a study with each seed. The options replace the study's."""

    out: values.APath = option("DIR", "For the runs, table and plot. The same command resumes.")
    _: KW_ONLY
    seeds: values.Several[int] = option("N ...", "A run for each.", default=None, several=_NUMBER)
    init: values.OptionalName = option("MODEL", "Weights to start from, or none.", default=None)
