"""The command that opens the labelling page."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli.output import report
from fewlabel.cli.summaries import skipped_summary
from fewlabel.runtime.run_files import RUN_RECORD


def label(
    model: o.Model,
    images: o.Images,
    labels: Annotated[
        Path, Option("--labels", metavar="FILE.csv", help="Gets the answers. It may be new.")
    ],
    random: Annotated[
        bool, Option("--random", help="A random sample without guesses, to measure accuracy on.")
    ] = False,
    port: Annotated[int, Option(metavar="N", help="Any free one by default.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    bands: o.Bands = None,
    show_bands: Annotated[
        list[str] | None, Option(metavar="R G B", help="The bands to show as colours: 4 3 2.")
    ] = None,
    path_column: o.PathColumn = None,
    label_column: o.LabelColumn = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Label suggested images on a page in your browser."""
    result = fewlabel.label(
        model,
        images,
        labels,
        random=random,
        port=port,
        browser=not no_browser,
        bands=o.parse_bands(bands),
        show_bands=o.parse_bands(show_bands, option="--show-bands"),
        path_column=path_column,
        label_column=label_column,
        seed=seed,
        device=device,
        precision=precision,
    )
    total = sum(result.counts.values())
    lines = [
        *skipped_summary(result.skipped),
        f"{labels} has {total:,} labels, {result.added:,} new.",
    ]
    if random:
        lines.append("Give it to `fit` as --test.")
    elif len(result.counts) > 1:
        fit = ["fewlabel", "fit", str(images), "--labels", str(labels)]
        fit += ["--bands", *bands] if bands else []
        fit += ["--path-column", path_column] if path_column else []
        fit += ["--label-column", label_column] if label_column else []
        fit += ["--init", model, "--steps", "0"] if Path(model, RUN_RECORD).exists() else []
        lines.append(f"Next: {shlex.join(fit)} --out NEW_RUN")
    report(lines, asdict(result), as_json)
