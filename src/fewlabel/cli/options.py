"""The options that commands share, and the parsing of their values."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewlabel.errors import InputError
from fewlabel.request import DEFAULT_START, LOGGERS, ClassWeights

Images = Annotated[
    Path,
    Argument(metavar="IMAGES", help="A folder, searched at any depth; or .tar or .parquet shards."),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, hub id, timm name or weights file.")
]
Run = Annotated[Path, Argument(metavar="RUN", help="The folder that fit wrote.")]
RUN_HELP = "Folder for the run. The same command again resumes it."
RunOut = Annotated[Path, Option(metavar="RUN", help=RUN_HELP)]
Test = Annotated[
    Path | None,
    Option(metavar="DIR", help="Class folders or a label file to measure on; never trained on."),
]
Budget = Annotated[
    str | None, Option(metavar="TIME", help="Time for the whole command: 90s, 10m (default), 2h.")
]
Steps = Annotated[
    int | None, Option(metavar="N", help="Steps to train for. 0 keeps the frozen start.")
]
Epochs = Annotated[int | None, Option(metavar="N", help="Passes over the images.")]
Init = Annotated[
    str,
    Option(
        metavar="MODEL",
        help=f"Weights to start from, or none. auto is {DEFAULT_START}, or none if the recipe "
        "has an architecture.",
    ),
]
Method = Annotated[
    str | None,
    Option(metavar="NAME", help="msn, nnclr, msn-nn, simclr, moco, byol, swav, dino, mae, ibot."),
]
Bands = Annotated[
    list[str] | None,
    Option(metavar="N ...", help="The bands to use, from 1: 4 3 2. All by default."),
]
PathColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of LABELS that holds the paths.")
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of LABELS that holds the labels.")
]
LABELS_HELP = "A CSV or Excel file with path,label, or a folder of class folders."
ImageSize = Annotated[int | None, Option(metavar="PX", help="Side of the encoder's input.")]
Augment = Annotated[
    list[str] | None,
    Option(
        metavar="KIND ...",
        help="auto (default), photo, overhead, microscopy, colour or unmirrored.",
    ),
]
Recipe = Annotated[str | None, Option(metavar="NAME|FILE", help="A built-in or TOML recipe.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE ...", help="Change recipe keys.")
]
Seed = Annotated[int, Option(metavar="N", help="Seed for everything random.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[
    str, Option(metavar="NAME", help="auto, float32, bfloat16, or int8 for embedding.")
]
MicroBatch = Annotated[
    int | None,
    Option(metavar="N", help="Images a process trains on at once. The batch is unchanged."),
]
CheckpointActivations = Annotated[
    bool, Option("--checkpoint-activations", help="Recompute activations, to save memory.")
]
SaveEvery = Annotated[
    str | None, Option(metavar="TIME", help="Time between checkpoints: about 1m by default.")
]
Logger = Annotated[
    list[str] | None, Option(metavar="NAME", help="Also send metrics to tensorboard or wandb.")
]
FinishCollapsed = Annotated[
    bool, Option("--finish-collapsed", help="Train to the end even if the run collapses.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]

# What a further value of each list option looks like; any other word is the next argument.
_LIST_VALUES = {
    **dict.fromkeys(("--shots", "--seeds", "--percent", "--learning-rate"), r"[\d.]+(e-?\d+)?"),
    **dict.fromkeys(("--set", "--class-weights"), r"[^-].*=.*"),
    **dict.fromkeys(("--bands", "--show-bands"), r"[\d,]+"),
    "--augment": "photo|overhead|microscopy|colour|unmirrored",
    "--logger": "|".join(LOGGERS),
    "--subset": r"[^-].*\.txt",
}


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


def repeat_list_options(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--shots 1 2` as `--shots 1 --shots 2`, the only form that Typer reads."""
    rewritten: list[str] = []
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals and name in _LIST_VALUES:
            rewritten += [name, value]
            continue
        option = rewritten[-2] if len(rewritten) > 1 else ""
        if option in _LIST_VALUES and re.fullmatch(_LIST_VALUES[option], word, re.DOTALL):
            rewritten.append(option)
        rewritten.append(word)
    return rewritten
