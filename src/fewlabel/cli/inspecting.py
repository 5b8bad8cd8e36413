"""The command that audits a collection."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli.output import report
from fewlabel.cli.summaries import skipped_summary
from fewlabel.results import InspectResult

_MOST_SHOWN = 10


def inspect(
    images: o.Images,
    labels: Annotated[Path | None, Option("--labels", metavar="LABELS", help=o.LABELS_HELP)] = None,
    test: Annotated[
        Path | None, Option(metavar="DIR", help="Class folders to look for in IMAGES.")
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="Judges outliers and labels by content."),
    ] = None,
    bands: o.Bands = None,
    path_column: o.PathColumn = None,
    label_column: o.LabelColumn = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Audit images and labels before a run."""
    result = fewlabel.inspect(
        images,
        labels=labels,
        test=test,
        model=model,
        bands=o.parse_bands(bands),
        path_column=path_column,
        label_column=label_column,
        device=device,
        precision=precision,
    )
    report(_summary(result), asdict(result), as_json)


def _summary(result: InspectResult) -> Iterator[str]:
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
    return shown + (len(counts) > most) * f"; and {len(counts) - most:,} more"


def _group(names: Sequence[str]) -> str:
    return " = ".join(names[:4]) + (len(names) > 4) * f" and {len(names) - 4:,} more"


def _listing(title: str, entries: Sequence[str]) -> Iterator[str]:
    yield f"{title}: {len(entries):,}" if entries else f"{title}: none found"
    yield from (f"  {entry}" for entry in entries[:_MOST_SHOWN])
    if len(entries) > _MOST_SHOWN:
        yield f"  and {len(entries) - _MOST_SHOWN:,} more, which --json lists"
