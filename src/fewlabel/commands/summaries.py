"""The words that several commands' summaries share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fewlabel.errors import counted
from fewlabel.results import (
    EMBEDDING_SIZE,
    Embeddings,
    Estimate,
    Predictions,
    Scores,
    Skipped,
    wilson,
)

_MOST_SKIPPED = _MOST_CLASSES = 10
USED_LABELS = "This encoder trained on labels: it is an upper bound, not a method."


def skipped_summary(skipped: Sequence[Skipped]) -> Iterator[str]:
    if skipped:
        yield f"Skipped {counted(len(skipped), 'unreadable image')}:"
    for entry in skipped[:_MOST_SKIPPED]:
        yield f"  {entry.path}: {entry.reason}"
    if len(skipped) > _MOST_SKIPPED:
        yield f"  and {len(skipped) - _MOST_SKIPPED:,} more, which --json lists"


def comparison(
    start: Scores, learnt: Scores | None, *, used_labels: bool = False, prefix: str = ""
) -> Iterator[str]:
    for name, scores in (("After learning", learnt), ("Starting encoder", start)):
        if scores is None:
            continue
        size = scores.image_size
        yield "Your embeddings:" if size == EMBEDDING_SIZE else f"{name}, at {size} px:"
        if scores.estimate:
            yield f"  {prefix}estimated from the labels: {interval(scores.estimate)}"
        elif used_labels and scores is learnt:
            yield "  no estimate is possible from labels that were trained on"
        else:
            yield "  no estimate is possible with one label, or one group, a class"
        if test := scores.test:
            measured = interval(wilson(test.accuracy, test.count))
            yield (
                f"  {prefix}measured on {test.count:,} test images: {measured}, "
                f"balanced {test.balanced_accuracy:.1%}"
            )


def recall_summary(recall: Mapping[str, float]) -> str:
    worst = sorted(recall, key=recall.__getitem__)[:_MOST_CLASSES]
    shown = ", ".join(f"{name} {recall[name]:.0%}" for name in worst)
    return f"{'lowest ' if len(recall) > len(worst) else ''}recall: {shown}"


def interval(estimate: Estimate) -> str:
    return f"{estimate.accuracy:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"


def rows_summary(result: Predictions | Embeddings, out: Path | None) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    if out:
        yield f"Wrote the rows of {counted(len(result.paths), 'image')} to {out}."


def rows_fields(result: Predictions | Embeddings, out: Path | None) -> dict[str, Any]:
    """What --json prints when the rows themselves are in a file."""
    skipped = [asdict(entry) for entry in result.skipped]
    return {"images": len(result.paths), "skipped": skipped, "out": out and str(out)}
