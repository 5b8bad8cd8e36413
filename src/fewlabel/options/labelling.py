"""The options of the commands that come before a run: inspecting and labelling."""

import os
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Any

from fewlabel.errors import InputError
from fewlabel.options import shared, values
from fewlabel.options.declaration import option
from fewlabel.options.learning import DEFAULT_START
from fewlabel.runtime.files import nearest_existing

_TEXT_TABLES = (".csv", ".tsv", ".txt")


class InspectOptions(shared.TaskOption, shared.LabelledImages, shared.DeviceOptions, kw_only=True):
    """Find what would spoil a run: unreadable files, copies, leaks, outliers, wrong labels."""

    labels: values.Source = option("LABELS", shared.LABELS_HELP, default=None)
    test: values.OptionalPath = option("DIR", "Class folders to look for in IMAGES.", default=None)
    model: values.OptionalName = option(
        "MODEL", "Judges outliers and labels by content.", default=None
    )


class _Choosing(shared.TaskOption, shared.SeedOption, shared.LabelledImages, shared.ModelAndImages):
    """MODEL comes first and may be left out, so each value may be in the place before its own."""

    model: values.Name = option(
        "MODEL",
        "A run folder, hub id, timm name or weights file. By default, the encoders of fit.",
        default=None,
        argument=True,
    )
    images: values.Images = option(
        "IMAGES",
        "A folder, searched at any depth; or .tar or .parquet shards.",
        default=None,
        argument=True,
    )

    def _place_arguments(self, table: str) -> None:
        """`table` names the option that may follow the images."""
        given: dict[str, Any] = vars(self)
        if given[table] is None and _is_table(given["images"]):
            given.update({table: given["images"], "images": None})
        if given["images"] is None:
            given.update(images=given["model"], model=None)
        if given["images"] is None:
            raise InputError("IMAGES is missing. Give the folder that holds the images.")
        if str(given["model"]).lower() == "none":
            given["model"] = DEFAULT_START

    @property
    def names_model(self) -> bool:
        return self.model != DEFAULT_START


def _is_table(value: object) -> bool:
    return isinstance(value, str | Path) and str(value).lower().endswith((*_TEXT_TABLES, ".xlsx"))


class SuggestOptions(shared.OverwriteOption, _Choosing):
    """Pick the images most worth labelling, and write a CSV file to fill in."""

    out: values.OptionalPath = option(
        "FILE.csv", "Gets path, and a blank label; or .xlsx.", default=None, required=True
    )
    _: KW_ONLY
    n: int = option("N", "How many images.", default=50, count=True)
    labels: values.Source = option("LABELS", f"Those so far. {shared.LABELS_HELP}", default=None)
    random: bool = option("", "A random sample instead, to measure accuracy on.", default=False)
    audit: bool = option("", "The sample that narrows `audit`'s intervals most.", default=False)
    budget: values.TimeLimit = option(
        "TIME", "Time for embedding: up to 5m by default.", default=None
    )

    def __post_init__(self) -> None:
        self._place_arguments("out")
        super().__post_init__()
        if self.audit and not self.names_model:
            raise InputError(
                "--audit needs the model that is to be audited. Give its run as MODEL."
            )
        if self.audit and self.random:
            raise InputError("--audit and --random are two ways to draw a sample. Give one.")


class LabelOptions(_Choosing):
    """Label suggested images on a page in your browser, until Finish or Ctrl-C."""

    labels: values.APath = option(
        "FILE.csv",
        "Gets the answers. It may be new. Class folders and Excel files are copied to one.",
        default=None,
        required=True,
    )
    _: KW_ONLY
    random: bool = option(
        "", "A random sample without guesses, to measure accuracy on.", default=False
    )
    port: int = option("N", "Any free one by default.", default=0)
    browser: bool = option("", "Only print the address.", default=True)
    show_bands: values.Several[int] = option(
        "R G B",
        "The bands to show as colours: 4 3 2.",
        default=None,
        several=r"[\d,]+",
        parse=partial(values.parse_bands, option="--show-bands"),
    )

    def __post_init__(self) -> None:
        self._place_arguments("labels")
        if vars(self)["labels"] is None:
            raise InputError("`label` needs a file for the answers. Give labels='labels.csv'.")
        super().__post_init__()
        if not isinstance(self.images, Path):
            raise InputError("`label` shows files. Give the folder that holds the images.")
        file = self.answers
        if file != self.labels and not self.labels.exists():
            raise InputError(
                f"{self.labels} does not exist, and `label` starts only CSV files. Name one such "
                "as labels.csv."
            )
        nearest = nearest_existing(file.resolve().parent)
        if not all(os.access(each, os.W_OK) for each in (nearest, file) if each.exists()):
            raise InputError(f"Cannot write {file}. Give --labels a file in a folder of your own.")

    @property
    def answers(self) -> Path:
        """The file that is written. Labels of any other kind are copied to one beside them."""
        if self.labels.suffix.lower() in _TEXT_TABLES and not self.labels.is_dir():
            return self.labels
        source = self.labels.resolve()
        return source.with_name(f"{source.name if source.is_dir() else source.stem}-answers.csv")
