"""How far the labelling has come and what to do next, for the page and the terminal alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fewlabel.classify.advice import ENOUGH_RANDOM
from fewlabel.data.columns import AUDIT, RANDOM
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import counted
from fewlabel.labelling.assessment import Assessment, why_no_estimate
from fewlabel.options.declaration import flag
from fewlabel.options.labelling import LabelOptions
from fewlabel.options.learning import FitOptions
from fewlabel.options.shared import (
    BandOptions,
    ColumnOptions,
    DeviceOptions,
    SeedOption,
    TileOptions,
)
from fewlabel.results import Estimate
from fewlabel.runtime.run_files import RUN_RECORD
from fewlabel.runtime.system import shell_command
from fewlabel.tasks import task_for


@dataclass(frozen=True)
class Standing:
    title: str  # shown if there is no estimate
    basis: str
    advice: str
    command: str = ""
    estimate: Estimate | None = None
    may_stop: bool = False
    may_save: bool = False  # whether `command` makes a model that the page can save


def is_sample(labelled: Labelled) -> bool:
    """Whether every label was drawn to measure a model on."""
    return set(labelled.how_chosen(labelled.labels)) <= {RANDOM, AUDIT}


def of_training(
    labelled: Labelled,
    assessment: Assessment | None,  # None if it would be out of date
    options: LabelOptions,
    *,
    doubts: int,
    has_more: bool,  # images to label
) -> Standing:
    task = task_for(labelled.syntax)
    command = fit_command(options, task.wording.flags) if labelled.is_varied else ""
    lack = why_no_estimate(labelled)
    if lack or assessment is None or assessment.judged is None:
        text = (
            "" if not lack else "Label more images." if has_more else "No image is left to label."
        )
        lack = lack or "The model has not caught up with these labels."
        return Standing("No estimate yet", lack, text, command, None, not has_more, bool(command))
    drawn = labelled.how_chosen(labelled.labels).count(RANDOM)
    if drawn == len(labelled):
        source = "which are a random sample"
    elif drawn:
        source = f"of which {drawn:,} were drawn at random"
    else:
        source = "which are not a random sample"
    advice = assessment.advice(task, doubts=doubts)
    is_enough = advice.action != "label"
    text = f"These labels are enough to run fit. {advice.text}" if is_enough else advice.text
    basis = f"As fit would estimate it from your {len(labelled):,} labels, {source}."
    may_stop = is_enough or not has_more
    return Standing("", basis, text, command, assessment.judged.estimate, may_stop, may_save=True)


def as_addition(standing: Standing, options: LabelOptions) -> Standing:
    """For a file of further labels, such as the queue that `predict` leaves."""
    lack = (
        f"This file has none of the labels that {options.model} learnt from. To keep those, add "
        "their rows before you run fit."
    )
    return replace(standing, advice=f"{lack} {standing.advice}", may_save=False)


def of_sample(labelled: Labelled, options: LabelOptions) -> Standing:
    known = {"RUN": options.model, "IMAGES": str(options.images), "SAMPLE": str(options.answers)}
    words = task_for(labelled.syntax).wording.sample_command.split()
    command = shell_command(
        [*(known.get(word, word) for word in words), *_column_flags(options), *options.tile_flags]
    )
    if len(labelled) < ENOUGH_RANDOM:
        advice = f"Label at least {ENOUGH_RANDOM}, and skip none."
    else:
        advice = "That is enough to quote. Four times as many labels would halve the intervals."
    return Standing(
        f"A sample of {counted(len(labelled), 'label')}",
        "They are to measure the model, so its guesses are not shown.",
        advice,
        command if labelled else "",
        may_stop=len(labelled) >= ENOUGH_RANDOM,
    )


def of_predictions(file: LabelFile) -> Standing:
    title = f"{counted(len(file.asked), 'image')} without an answer"
    return Standing(
        title if file.asked else "Every row has an answer",
        f"predict wrote {file.path.name}. The rows with a label and a confidence "
        f"({len(file.predicted):,}) are the model's answers, and do not count as yours.",
        "To learn from your answers, add the rows with no confidence to your own label file.",
        may_stop=not file.asked,
    )


def fit_command(options: LabelOptions, flags: Sequence[str] = ()) -> str:
    words = ["fewlabel", "fit", str(options.images), "--labels", str(options.answers), *flags]
    words += ["--bands", *map(str, options.bands)] if options.bands else []
    words += ["--stack", options.stack] if options.stack else []
    words += options.tile_flags
    words += ["--seed", str(options.seed)] if options.seed else []
    words += [word for name, value in _start(options).items() for word in (flag(name), str(value))]
    return shell_command([*words, *_column_flags(options), "--out", "NEW_RUN"])


def fit_options(options: LabelOptions, file: LabelFile, out: Path) -> FitOptions:
    """What `fit_command` says, for the page to run."""
    groups = (BandOptions, TileOptions, SeedOption, DeviceOptions)
    same = {name: value for group in groups for name, value in options.values_of(group).items()}
    same |= options.values_of(ColumnOptions) if options.answers == options.labels else {}
    multi_label = not file.syntax.is_exclusive
    return FitOptions(
        options.images, file.path, out, multi_label=multi_label, **same, **_start(options)
    )


def _start(options: LabelOptions) -> dict[str, Any]:
    """The options with which `fit` finds the page's index."""
    if Path(options.model, RUN_RECORD).exists():
        return {"init": options.model, "steps": 0}
    return {"init": options.model} if options.names_model else {}


def _column_flags(options: LabelOptions) -> list[str]:
    if options.answers != options.labels:  # a copy has the usual columns
        return []
    flags = ["--path-column", options.path_column] if options.path_column else []
    return flags + (["--label-column", options.label_column] if options.label_column else [])
