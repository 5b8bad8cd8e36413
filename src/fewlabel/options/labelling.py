"""The options of the commands that come before a run: inspecting and labelling."""

import os
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path

from fewlabel.errors import InputError
from fewlabel.options import shared, values
from fewlabel.options.declaration import option
from fewlabel.runtime.files import nearest_existing


class InspectOptions(shared.TaskOption, shared.LabelledImages, shared.DeviceOptions, kw_only=True):
    """Find what would spoil a run: unreadable files, copies, leaks, outliers, wrong labels."""

    labels: values.Source = option("LABELS", shared.LABELS_HELP, default=None)
    test: values.OptionalPath = option("DIR", "Class folders to look for in IMAGES.", default=None)
    model: values.OptionalName = option(
        "MODEL", "Judges outliers and labels by content.", default=None
    )


class SuggestOptions(
    shared.TaskOption,
    shared.SeedOption,
    shared.OverwriteOption,
    shared.LabelledImages,
    shared.ModelAndImages,
):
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
        super().__post_init__()
        if self.audit and self.random:
            raise InputError("--audit and --random are two ways to draw a sample. Give one.")


class LabelOptions(
    shared.TaskOption, shared.SeedOption, shared.LabelledImages, shared.ModelAndImages
):
    """Label suggested images on a page in your browser, until Finish or Ctrl-C."""

    labels: values.APath = option("FILE.csv", "Gets the answers. It may be new.")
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
        super().__post_init__()
        file = self.labels
        if not isinstance(self.images, Path):
            raise InputError("`label` shows files. Give the folder that holds the images.")
        if file.is_dir() or file.suffix.lower() not in (".csv", ".tsv", ".txt"):
            raise InputError(
                f"`label` adds rows to a CSV file, and {file} is none. Save your labels as "
                "'CSV UTF-8', or name a new file such as labels.csv."
            )
        nearest = nearest_existing(file.resolve().parent)
        if not all(os.access(each, os.W_OK) for each in (nearest, file) if each.exists()):
            raise InputError(f"Cannot write {file}. Give --labels a file in a folder of your own.")
