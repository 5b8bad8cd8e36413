"""The report's opening, in plain words: how accurate, how sure, what helped, and what next."""

from dataclasses import dataclass
from pathlib import Path

from fewlabel.classify.advice import command_for
from fewlabel.data.images.origins import Collection
from fewlabel.errors import counted
from fewlabel.results import DistillResult, Estimate, FitResult, PretrainResult, Scores, wilson
from fewlabel.runtime.system import shell_command
from fewlabel.storage.evidence import Audit
from fewlabel.storage.record import RunRecord
from fewlabel.tasks import task_of
from fewlabel.tasks.base import has_unlabelled

Result = FitResult | PretrainResult | DistillResult

_RANGES = "Each shaded range very likely holds its true figure."
_AFTER_PRETRAINING = {
    "Label some images.": "fewlabel label RUN IMAGES --labels LABELS",
    "Then fit a classifier.": "fewlabel fit IMAGES --labels LABELS --init RUN --steps 0 --out RUN2",
}
_BEFORE_AN_AUDIT = {
    "Draw a sample to test it on.": "fewlabel suggest RUN IMAGES --audit --out sample.csv",
    "Label that, and measure the model.": "fewlabel audit RUN IMAGES --labels sample.csv",
}
_AFTER_AN_AUDIT = {"Use the model.": "fewlabel predict RUN NEW_IMAGES --out predictions.csv"}
_FOR_THE_REST = "fewlabel predict RUN IMAGES --out predictions.csv"


@dataclass(frozen=True)
class Verdict:
    headline: str
    accuracies: dict[str, Estimate]  # by what each describes
    sureness: str
    learning: str  # what the unlabelled images did for the model


@dataclass(frozen=True)
class Step:
    advice: str
    command: str  # ready to paste
    unknown: list[str]  # the placeholders that are left in it


def percent(share: float) -> str:
    """A whole percentage, unless that would pass for all or for none."""
    if 0.995 <= share < 1:
        return f"{min(share, 0.999):.1%}"
    if 0 < share <= 0.005:
        return "<1%"
    return f"{share:.0%}"


def verdict(result: Result, audit: Audit | None) -> Verdict:
    if isinstance(result, PretrainResult):
        return Verdict(
            "This run holds an encoder, which describes images. It has no classes yet.",
            {},
            "It trained on labels, so it is an upper bound, not a method."
            if result.uses_labels
            else "Its accuracy depends on the labels that you give it.",
            comparison(result.start, result.learnt)
            or f"It took {result.steps:,} steps. Nothing was measured to compare it by.",
        )
    accuracies, audited = dict[str, Estimate | None](), ""
    if audit:
        accuracies[f"Measured on a random sample of {audit.sample:,}"] = audit.accuracy
        audited = (
            f"The first is the one to quote for the {audit.images:,} images in "
            f"“{audit.collection}”, from which its sample was drawn on {audit.date}. "
        )
    if isinstance(result, DistillResult):
        accuracies["Agreement with the teacher"] = result.agreement
        accuracies["The teacher's estimated accuracy"] = result.teacher_estimate
        return Verdict(
            f"This small model gives its teacher's answer for {percent(result.agreement.accuracy)} "
            "of new images.",
            {title: each for title, each in accuracies.items() if each},
            f"{_RANGES} {audited or 'Its own accuracy has not been measured. '}The agreement is "
            f"from {result.held_out:,} images that it did not train on.",
            f"It learnt from its teacher's answers for them. It is {result.speed_up:.1f} times as "
            f"fast, and takes {result.bytes / 1e6:.1f} MB.",
        )
    if test := result.test:
        accuracies[f"Measured on {test.count:,} test images"] = wilson(test.accuracy, test.count)
    accuracies[f"Estimated for {task_of(result).wording.estimated}"] = result.estimate
    accuracies["Estimated if classes were equally common"] = result.balanced_estimate
    shown = {title: each for title, each in accuracies.items() if each}
    return Verdict(
        result.verdict,
        shown,
        f"{_RANGES if shown else ''} {audited}{_sureness(result, is_audited=bool(audit))}",
        _help_from_unlabelled(result),
    )


def _help_from_unlabelled(result: FitResult) -> str:
    if not has_unlabelled(result):
        return "There were none: every image has a label."
    if result.is_of_one_class:
        return "They were not used, since some of them may be anomalous."
    return f"{comparison(result.start, result.learnt)} {what_was_learnt(result)}"


def _sureness(result: FitResult, *, is_audited: bool) -> str:
    if result.test:
        estimates = " The estimates come from your labels alone." if result.estimate else ""
        return f"Quote what was measured: the model never saw the test images' labels.{estimates}"
    if result.is_of_one_class:
        return (
            "Each labelled image was compared with the others to set the threshold. "
            "How many anomalies it catches has not been measured."
        )
    if result.estimate is None:
        return "With one label, or one group, for each class, there is none to check the model on."
    method = "For the estimates, each label was hidden in turn, to see if the model got it right."
    if is_audited:
        return method
    if result.random_labels == result.labelled:
        return f"{method} The labels are a random sample. More of them narrow the range."
    return f"{method} Your labels may not be typical, so a random sample is a surer test."


def what_was_learnt(result: FitResult) -> str:
    """What the unlabelled images were used for."""
    sentences = []
    if result.steps and result.kept == "learnt":
        sentences.append(
            f"The network was adapted to your images in {counted(result.steps, 'step')}."
        )
    if result.unlabelled_used:
        sentences.append(
            f"The model learnt from {counted(result.unlabelled_used, 'unlabelled image')}."
        )
    return " ".join(sentences) or "The model learnt from the labelled images alone."


def comparison(start: Scores | None, learnt: Scores | None) -> str:
    """The score without the unlabelled images and with them, and whether that may be chance."""
    if not (start and learnt):
        return ""
    before, after = (
        wilson(each.test.accuracy, each.test.count) if each.test else each.estimate
        for each in (start, learnt)
    )
    if not (before and after):
        return "The labels are too few to tell."
    answer = "The difference could be chance."
    if not after.low <= before.accuracy <= after.high:
        answer = "Yes." if after.accuracy > before.accuracy else "No."
    score = "The score on the test images" if learnt.test else "The estimate"
    return (
        f"{answer} {score} is {percent(after.accuracy)} with them, and {percent(before.accuracy)} "
        "from the labelled images alone."
    )


def next_steps(
    result: Result, folder: Path, record: RunRecord, images: Collection | None, audit: Audit | None
) -> list[Step]:
    commands, of_embeddings = _AFTER_PRETRAINING, record.of_embeddings
    if isinstance(result, DistillResult):
        commands = _AFTER_AN_AUDIT if audit else _BEFORE_AN_AUDIT
    if isinstance(result, FitResult):
        assert result.advice
        flags = task_of(result).wording.flags
        command = command_for(result.advice, embeddings=of_embeddings, flags=flags)
        commands = {result.advice.text: command}
        if result.advice.action == "use" and has_unlabelled(result):
            commands["Or label the rest of the images that it learnt from."] = _FOR_THE_REST
    run, sources = folder.resolve(), record.sources
    known = {"RUN": [str(run)], "RUN2": [f"{run}-fit"], "LABELS": ["more-labels.csv"]}
    if of_embeddings and sources and sources.images:
        images = Path(sources.images)
    if isinstance(images, Path):
        known["IMAGES"] = known["EMBEDDINGS"] = [str(images.resolve())]
    labels = Path(sources.labels) if sources and sources.labels else None
    if sources and labels and labels.exists():
        known["LABELS"] = [str(labels), *sources.column_flags]
    return [_filled_in(advice, command, known) for advice, command in commands.items()]


def _filled_in(advice: str, command: str, known: dict[str, list[str]]) -> Step:
    words = [each for word in command.split() for each in known.get(word, [word])]
    unknown = [word for word in command.split() if word.isupper() and word not in known]
    return Step(advice, shell_command(words), unknown)
