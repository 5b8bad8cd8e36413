"""The options of the commands that learn from images."""

from dataclasses import KW_ONLY
from functools import cached_property

from fewlabel.errors import InputError
from fewlabel.options import shared, values
from fewlabel.options.declaration import flag, option
from fewlabel.runtime.budget import Length

DEFAULT_START = "facebook/dinov2-small"
COMPANION = (
    "timm/resnet18.a1_in1k"  # a convnet errs on other images, and adds a quarter to the cost
)
LARGER_ENCODER = "facebook/dinov2-base"  # joins those two if the budget allows
DEFAULT_STUDENT = "timm/mobilenetv3_small_100.lamb_in1k"
_RUN_HELP = "Folder for the run. The same command again resumes it."
_OF_AN_ENCODER = (
    "init",
    "steps",
    "method",
    "recipe",
    "set",
    "augment",
    "image_size",
    "bands",
    "stack",
    "tile",
)


class TrainingOptions(
    shared.RecipeOptions,
    shared.ImageSizeOption,
    shared.LabelledImages,
    shared.SeedOption,
    shared.CompileOption,
    shared.RuntimeOptions,
    kw_only=True,
):
    labels: values.Source = option("LABELS", f"To measure by. {shared.LABELS_HELP}", default=None)
    test: values.OptionalPath = option(
        "DIR", "Class folders or a label file to measure on; never trained on.", default=None
    )
    budget: str | float | None = option(
        "TIME", "Time for the whole command: 90s, 10m (default), 2h.", default=None
    )
    init: values.Starts = option(
        "MODEL",
        f"Weights to start from, or none. auto is {DEFAULT_START}, or none if the recipe has an "
        "architecture. Repeat it for `fit` to use several together.",
        default="auto",
        several="$^",  # each needs its own flag
    )
    method: str | None = option(
        "NAME", "msn, nnclr, msn-nn, simclr, moco, byol, swav, dino, mae, ibot.", default=None
    )
    augment: values.Presets = option(
        "KIND ...",
        "auto (default), photo, overhead, microscopy, colour or unmirrored.",
        default=None,
        several="photo|overhead|microscopy|colour|unmirrored",
        recorded=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.length  # checks it, and starts the clock before PyTorch is imported

    @cached_property
    def length(self) -> Length:
        return Length.of(self.budget, 0 if self.has_embeddings else self.steps, None)

    @cached_property
    def has_embeddings(self) -> bool:
        """Whether `images` holds embeddings. Only `fit` has a use for them."""
        return False


class FitOptions(shared.TaskOption, TrainingOptions):
    """Learn from all the images, fit a classifier on the labelled ones, estimate its accuracy."""

    labels: values.Source = option("LABELS", shared.LABELS_HELP)
    out: values.RunOrTemporary = option("RUN", _RUN_HELP, default=None, required=True)
    _: KW_ONLY
    class_weights: values.Weights = option(
        "balanced|CLASS=WEIGHT ...",
        "How much each class's labels count.",
        default=None,
        several="[^-].*=.*",
        parse=values.parse_weights,
        recorded=True,
    )
    report: bool = option("", "Do not write RUN/report.html.", default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels is None:
            raise InputError("`fit` needs labels. To learn without any, use `pretrain`.")
        if self.has_embeddings:
            given = [
                name
                for name in _OF_AN_ENCODER
                if getattr(self, name) not in (None, 0, [], {}, ["auto"])
            ]
            if given:
                raise InputError(
                    f"IMAGES holds embeddings, so no encoder runs. Drop {flag(given[0])}, "
                    "or give the images' paths alone."
                )

    @cached_property
    def has_embeddings(self) -> bool:
        from fewlabel.data.embeddings import holds_embeddings

        return holds_embeddings(self.images)


class DryRunOptions(shared.EpochsOption, TrainingOptions, kw_only=True):
    """Resolve and check what `pretrain` would do, and estimate its cost. Nothing is written."""

    eval_every: int | None = option(
        "N", "Log the k-NN accuracy every N steps.", default=None, count=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_every and not self.labels:
            raise InputError("--eval-every measures k-NN accuracy, so it needs --labels.")

    @cached_property
    def length(self) -> Length:
        return Length.of(self.budget, self.steps, self.epochs)


class PretrainOptions(DryRunOptions):
    """Learn an encoder from the images alone. Labels and a test set only measure the result."""

    out: values.APath = option("RUN", _RUN_HELP)


class DistillOptions(
    shared.ImageSizeOption,
    shared.SeedOption,
    shared.RuntimeOptions,
    shared.ImagesArgument,
    shared.RunArgument,
):
    """Teach a small, quick network the answers that a fitted model gives for the images."""

    out: values.APath = option("RUN2", _RUN_HELP)
    _: KW_ONLY
    student: values.Name = option("MODEL", "The network that learns.", default=DEFAULT_STUDENT)
    budget: str | float | None = option(
        "TIME", "Time for the whole command: 90s, 10m (default), 2h.", default=None
    )
    steps: int | None = option("N", "Steps to train for, instead.", default=None, count=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.length  # checks it, and starts the clock before PyTorch is imported
        if self.out.resolve() == self.run.resolve():
            raise InputError("--out is the teacher's own folder. Choose another.")

    @cached_property
    def length(self) -> Length:
        return Length.of(self.budget, self.steps, None)


class DemoOptions(shared.SeedOption, shared.DeviceOptions):
    """Try `fit` on handwritten digits with 50 labels, from scratch and with no download."""

    out: values.APath = option("RUN", _RUN_HELP, default="runs/demo")
    _: KW_ONLY
    budget: str | float | None = option("TIME", "90s by default.", default=None)
    steps: int | None = option("N", "Steps to train for, instead.", default=None)
