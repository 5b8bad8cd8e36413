"""How far the labelling has come and what to do next, for the page and the terminal alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fewlabel.classify.advice import ENOUGH_RANDOM
from fewlabel.data.labels.columns import AUDIT, RANDOM
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import counted
from fewlabel.labelling.assessment import Assessment, why_no_estimate
from fewlabel.options.labelling import LabelOptions
from fewlabel.options.learning import DEFAULT_START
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


def is_sample(labelled: Labelled) -> bool:
    """Whether every label was drawn to measure a model on."""
    return set(labelled.how_chosen(labelled.labels)) <= {RANDOM, AUDIT}


def of_training(
    labelled: Labelled, assessment: Assessment, doubts: int, options: LabelOptions
) -> Standing:
    task = task_for(labelled.syntax)
    command = fit_command(options, task.wording.flags) if labelled.is_varied else ""
    lack = why_no_estimate(labelled)
    if lack or assessment.judged is None:
        lack = lack or "The model is at work on one."
        return Standing("No estimate yet", lack, "Label more images.", command)
    drawn = labelled.how_chosen(labelled.labels).count(RANDOM)
    if drawn == len(labelled):
        source = "which are a random sample"
    elif drawn:
        source = f"of which {drawn:,} were drawn at random"
    else:
        source = "which are not a random sample"
    advice = assessment.advice(task, doubts=doubts)
    may_stop = advice.action != "label"
    text = f"These labels are enough to run fit. {advice.text}" if may_stop else advice.text
    basis = f"As fit would estimate it from your {len(labelled):,} labels, {source}."
    return Standing("", basis, text, command, assessment.judged.estimate, may_stop)


def as_addition(standing: Standing, options: LabelOptions) -> Standing:
    """For a file of further labels, such as the queue that `predict` leaves."""
    lack = (
        f"This file has none of the labels that {options.model} learnt from. To keep those, add "
        "their rows before you run fit."
    )
    return replace(standing, advice=f"{lack} {standing.advice}")


def of_sample(labelled: Labelled, options: LabelOptions) -> Standing:
    known = {"RUN": options.model, "IMAGES": str(options.images), "SAMPLE": str(options.labels)}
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
    words = ["fewlabel", "fit", str(options.images), "--labels", str(options.labels), *flags]
    words += ["--bands", *map(str, options.bands)] if options.bands else []
    words += ["--stack", options.stack] if options.stack else []
    words += options.tile_flags
    if Path(options.model, RUN_RECORD).exists():
        words += ["--init", options.model, "--steps", "0"]
    elif options.model != DEFAULT_START:
        words += ["--init", options.model]
    return shell_command([*words, *_column_flags(options), "--out", "NEW_RUN"])


def _column_flags(options: LabelOptions) -> list[str]:
    flags = ["--path-column", options.path_column] if options.path_column else []
    return flags + (["--label-column", options.label_column] if options.label_column else [])
