"""The commands that put a finished model to work."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli import summaries
from fewlabel.cli.output import report
from fewlabel.errors import InputError
from fewlabel.results import Embeddings, Predictions


def predict(
    run: o.Run,
    images: o.Images,
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Gets path, label, confidence and unfamiliar.")
    ] = None,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Gets a folder of links for each class.")
    ] = None,
    min_confidence: Annotated[
        float, Option(metavar="P", help="Leave the label blank below this confidence.")
    ] = 0.0,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Label every image in a folder."""
    if not (out or sort_into):
        raise InputError("The labels need a place to go. Add --out FILE.csv, or --sort-into DIR.")
    result = fewlabel.predict(
        run,
        images,
        out,
        min_confidence=min_confidence,
        sort_into=sort_into,
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    remarks = [f"Linked {len(result.paths):,} images into {sort_into}."] if sort_into else []
    if blank := result.labels.count(""):
        remarks.append(f"{blank:,} are below --min-confidence, and have no label.")
    if strange := sum(result.unfamiliar):
        remarks.append(
            f"{strange:,} are unlike those that it learnt from: see the column unfamiliar."
        )
    _report_file(result, out, as_json, *remarks)


def embed(
    model: o.Model,
    images: o.Images,
    out: Annotated[Path, Option(metavar="FILE.npz", help="Gets paths and embeddings.")],
    image_size: o.ImageSize = None,
    bands: o.Bands = None,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Save the features of every image in a folder."""
    result = fewlabel.embed(
        model,
        images,
        out,
        image_size=image_size,
        bands=o.parse_bands(bands),
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    _report_file(result, out, as_json)


def _report_file(
    result: Predictions | Embeddings, out: Path | None, as_json: bool, *remarks: str
) -> None:
    count, skipped = len(result.paths), [asdict(entry) for entry in result.skipped]
    wrote = [f"Wrote {count:,} images' rows to {out}."] if out else []
    lines = [*summaries.skipped_summary(result.skipped), *wrote, *remarks]
    report(lines, {"images": count, "skipped": skipped, "out": out and str(out)}, as_json)
