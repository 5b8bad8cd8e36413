"""What to do next, as commands that can be pasted."""

from dataclasses import dataclass
from pathlib import Path

from fewlabel.classify.advice import command_for
from fewlabel.data.images.origins import Collection
from fewlabel.results import DistillResult, FitResult, PretrainResult
from fewlabel.runtime.system import shell_command
from fewlabel.storage.record import RunRecord
from fewlabel.tasks import task_of

_AFTER_PRETRAINING = {
    "Label some images.": "fewlabel label RUN IMAGES --labels LABELS",
    "Then fit.": "fewlabel fit IMAGES --labels LABELS --init RUN --steps 0 --out RUN2",
}
_AFTER_DISTILLING = {
    "Draw a sample to test it on.": "fewlabel suggest RUN IMAGES --audit --out sample.csv",
    "Label that, and audit the model.": "fewlabel audit RUN IMAGES --labels sample.csv",
}


@dataclass(frozen=True)
class Step:
    advice: str
    command: str
    unknown: list[str]  # the placeholders that are left in it


def next_steps(
    result: FitResult | PretrainResult | DistillResult,
    folder: Path,
    record: RunRecord,
    images: Collection | None,
) -> list[Step]:
    commands, of_embeddings = _AFTER_PRETRAINING, record.of_embeddings
    if isinstance(result, DistillResult):
        commands = _AFTER_DISTILLING
    if isinstance(result, FitResult):
        assert result.advice
        flags = task_of(result).wording.flags
        commands = {
            result.advice.text: command_for(result.advice, embeddings=of_embeddings, flags=flags)
        }
    run, sources = folder.resolve(), record.sources
    known = {"RUN": [str(run)], "RUN2": [f"{run}-fit"], "LABELS": ["more-labels.csv"]}
    if of_embeddings and sources and sources.images:
        images = Path(sources.images)
    if isinstance(images, Path):
        known["IMAGES"] = known["EMBEDDINGS"] = [str(images.resolve())]
    # `label` adds to a CSV file only, while `suggest` reads any labels.
    labels = Path(sources.labels) if sources and sources.labels else None
    if sources and labels and labels.exists() and (of_embeddings or labels.suffix == ".csv"):
        known["LABELS"] = [str(labels), *sources.column_flags]
    return [_filled_in(advice, command, known) for advice, command in commands.items()]


def _filled_in(advice: str, command: str, known: dict[str, list[str]]) -> Step:
    words = [each for word in command.split() for each in known.get(word, [word])]
    quoted = shell_command(words)
    return Step(advice, quoted, [w for w in command.split() if w.isupper() and w not in known])
