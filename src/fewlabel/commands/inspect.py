"""`inspect`: what would spoil a run."""

from collections.abc import Iterator, Mapping, Sequence

from fewlabel.commands.summaries import skipped_summary
from fewlabel.options.labelling import InspectOptions
from fewlabel.reporting.inspection import inspect
from fewlabel.results import InspectResult

_MOST_SHOWN = 10

run = inspect


def summary(result: InspectResult, options: InspectOptions) -> Iterator[str]:
    least, median, most = result.short_edges
    yield f"{result.images:,} readable images, read as {result.reading}."
    yield f"Sizes: {_tally(result.sizes, 4)}"
    yield f"Shorter edge: {least:,} to {most:,} px, median {median:,}"
    yield f"Stored as: {_tally(result.kinds)}"
    if result.counts:
        yield f"{sum(result.counts.values()):,} labels: {_tally(result.counts, 50)}"
    if result.test_counts:
        yield f"{sum(result.test_counts.values()):,} test images: {_tally(result.test_counts, 50)}"
    yield from skipped_summary(result.skipped)
    yield from _listing("Groups of exact copies", [*map(_group, result.duplicates)])
    yield from _listing("Groups of near copies", [*map(_group, result.near_duplicates)])
    if result.test_counts:
        leaks = [
            f"{leak.test} is {'an exact' if leak.exact else 'a near'} copy of {leak.training}"
            for leak in result.test_in_training
        ]
        yield from _listing("Test images that occur in training", leaks)
    yield from _listing("Outliers", result.outliers)
    if result.counts:
        suspects = [
            f"{each.path} is labelled {each.label!r}, and {each.evidence} {each.likely!r}"
            for each in result.suspect_labels
        ]
        yield from _listing("Labels to check", suspects)
    yield from result.notes


def _tally(counts: Mapping[str, int], most: int = _MOST_SHOWN) -> str:
    shown = "; ".join(f"{name} ({count:,})" for name, count in list(counts.items())[:most])
    return f"{shown}; and {len(counts) - most:,} more" if len(counts) > most else shown


def _group(names: Sequence[str]) -> str:
    shown = " = ".join(names[:4])
    return f"{shown} and {len(names) - 4:,} more" if len(names) > 4 else shown


def _listing(title: str, entries: Sequence[str]) -> Iterator[str]:
    yield f"{title}: {len(entries):,}" if entries else f"{title}: none found"
    yield from (f"  {entry}" for entry in entries[:_MOST_SHOWN])
    if len(entries) > _MOST_SHOWN:
        yield f"  and {len(entries) - _MOST_SHOWN:,} more, which --json lists"
