"""The command that picks images to label."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli.output import report
from fewlabel.cli.summaries import skipped_summary


def suggest(
    model: o.Model,
    images: o.Images,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Gets path, and a blank label.")],
    n: Annotated[int, Option("-n", metavar="N", help="How many images.")] = 50,
    labels: Annotated[
        Path | None, Option("--labels", metavar="LABELS", help=f"Those so far. {o.LABELS_HELP}")
    ] = None,
    random: Annotated[
        bool, Option("--random", help="A random sample instead, to measure accuracy on.")
    ] = False,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="Time for embedding: up to 5m by default.")
    ] = None,
    bands: o.Bands = None,
    path_column: o.PathColumn = None,
    label_column: o.LabelColumn = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Pick the images most worth labelling."""
    result = fewlabel.suggest(
        model,
        images,
        out,
        n=n,
        labels=labels,
        random=random,
        budget=budget,
        bands=o.parse_bands(bands),
        path_column=path_column,
        label_column=label_column,
        seed=seed,
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    lines = [*skipped_summary(result.skipped), f"Wrote {len(result.paths):,} images to {out}."]
    if random:
        lines.append("Fill in the labels, and give the file to `fit` as --test.")
    else:
        lines += [
            "Fill in the labels, and "
            + ("add the rows to those you have." if labels else "give the file to `fit`."),
            "They are not a random sample, so an estimate from them does not describe the "
            "collection. `suggest --random` picks images that do.",
        ]
    report(lines, asdict(result) | {"out": str(out)}, as_json)
