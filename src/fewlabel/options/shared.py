"""The groups of options that several commands have."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewlabel.data.columns import Columns
from fewlabel.data.label_syntax import SEVERAL_CLASSES
from fewlabel.data.scenes.tiling import NewTiling, Tiling
from fewlabel.errors import InputError
from fewlabel.options import values
from fewlabel.options.declaration import Options, flag, option
from fewlabel.options.overwriting import require_replaceable
from fewlabel.runtime.files import require_new_file
from fewlabel.runtime.progress import say

LABELS_HELP = "A CSV or Excel file with path,label, or a folder of class folders."


class ModelArgument(Options):
    model: values.Name = option(
        "MODEL", "A run folder, hub id, timm name or weights file.", argument=True
    )


class RunArgument(Options):
    run: values.RunFolder = option("RUN", "The folder that fit wrote.", argument=True)


class ImagesArgument(Options):
    images: values.Images = option(
        "IMAGES", "A folder, searched at any depth; or .tar or .parquet shards.", argument=True
    )


class BandOptions(Options, kw_only=True):
    bands: values.Several[int] = option(
        "N ...",
        "The bands to use, from 1: 4 3 2. All by default.",
        default=None,
        several=r"[\d,]+",
        parse=values.parse_bands,
        recorded=True,
    )
    stack: values.Projection = option(
        "first|max|mean", "What is read of a stack: max for z-stacks.", default=None, recorded=True
    )


class ColumnOptions(Options, kw_only=True):
    path_column: str | None = option("NAME", "The column of LABELS with the paths.", default=None)
    label_column: str | None = option("NAME", "The column of LABELS with the labels.", default=None)

    @property
    def columns(self) -> Columns:
        return Columns(self.path_column, self.label_column)


class TaskOption(ColumnOptions, kw_only=True):
    multi_label: bool = option(
        "", "An image has any number of classes: road;trees, or none.", default=False, recorded=True
    )

    @property
    def columns(self) -> Columns:
        columns = super().columns
        return replace(columns, syntax=SEVERAL_CLASSES) if self.multi_label else columns


class TileOptions(Options, kw_only=True):
    tile: int | None = option(
        "PX",
        "Cut large images into windows of this side. A run keeps its own; 0 cuts none.",
        default=None,
        recorded=True,
    )
    stride: int | None = option(
        "PX",
        "From one window to the next: --tile by default.",
        default=None,
        count=True,
        recorded=True,
    )
    magnification: float | None = option(
        "X",
        "Read slides at this power, such as 10. Their own by default.",
        default=None,
        recorded=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tile is not None and self.tile < 0:
            raise InputError("--tile is a window's side in pixels. Give 256, say, or 0 for none.")
        if self.magnification is not None and not 0 < self.magnification < 1000:
            raise InputError("--magnification is an objective's power. Give 5, 10 or 20, say.")

    def tiling(self, own: Tiling | None = None) -> Tiling | None:
        """How to cut the images. What is not given is as the model's `own`, if it has one."""
        if self.tile == 0 or not (self.tile or own):
            if self.stride or self.magnification:
                raise InputError("--stride and --magnification are for windows. Add --tile PX.")
            return None
        asked = {n: value for n, value in self.values_of(TileOptions).items() if value}
        if self.tile:
            asked.setdefault("stride", self.tile)
        if not own:
            return NewTiling(**asked)
        if not self.tile:
            say(f"Keeping to the model's --tile {own.tile}.")
        if self.magnification and own.magnification and own.pixel_metres:
            asked["pixel_metres"] = own.pixel_metres * (own.magnification / self.magnification)
        return replace(own, **asked)

    @property
    def tile_flags(self) -> list[str]:
        """For a command that is to cut the images as this one does."""
        given = self.values_of(TileOptions).items()
        return [word for n, value in given if value is not None for word in (flag(n), f"{value:g}")]


class LabelledImages(ColumnOptions, BandOptions, TileOptions, ImagesArgument):
    pass


class SeedOption(Options, kw_only=True):
    seed: values.Seed = option("N", "Seed for everything random.", default=0, recorded=True)


class ImageSizeOption(Options, kw_only=True):
    image_size: int | None = option("PX", "Side of the encoder's input.", default=None)


class OverwriteOption(Options, kw_only=True):
    overwrite: bool = option("", "Replace an existing output file.", default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (out := self.out_file):
            return
        require_new_file(out, overwrite=self.overwrite)
        if out.exists():
            require_replaceable(out, {name: v for name, v in vars(self).items() if name != "out"})

    @property
    def out_file(self) -> Path | None:
        return vars(self)["out"]


class RecipeOptions(Options, kw_only=True):
    steps: int | None = option("N", "Steps to train for. 0 keeps the frozen start.", default=None)
    recipe: values.OptionalName = option("NAME|FILE", "A built-in or TOML recipe.", default=None)
    set: Mapping[str, Any] | None = option(
        "KEY=VALUE ...",
        "Change recipe keys.",
        default=None,
        several="[^-].*=.*",
        parse=values.parse_settings,
    )


class EpochsOption(Options, kw_only=True):
    epochs: int | None = option("N", "Passes over the images.", default=None)


class DeviceOptions(Options, kw_only=True):
    device: str = option("NAME", "auto, cpu, cuda, cuda:N or mps.", default="auto")
    precision: str = option(
        "NAME", "auto, float32, bfloat16, float16, or int8 for embedding.", default="auto"
    )


class ModelAndImages(DeviceOptions, ImagesArgument, ModelArgument):
    pass


class MemoryOptions(DeviceOptions, kw_only=True):
    micro_batch: int | None = option(
        "N", "Images a process trains on at once. The batch is unchanged.", default=None, count=True
    )
    checkpoint_activations: bool = option(
        "", "Recompute activations, to save memory.", default=False
    )


class RuntimeOptions(MemoryOptions, kw_only=True):
    """How a run is carried out. Any of these may change when it is resumed."""

    save_every: values.Interval = option(
        "TIME", "Time between checkpoints: about 1m by default.", default=None
    )
    logger: values.Loggers = option(
        "NAME",
        "Also send metrics to tensorboard or wandb.",
        default=None,
        several="|".join(values.LOGGERS),
    )
    finish_collapsed: bool = option(
        "", "Train to the end even if the run collapses.", default=False
    )


class CompileOption(Options, kw_only=True):
    compile: str = option(
        "auto|on|off",
        "Compile the encoder for tuning. auto does for long CUDA runs.",
        default="auto",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compile not in ("auto", "on", "off"):
            raise InputError(f"Unknown --compile {self.compile!r}. Use auto, on or off.")
