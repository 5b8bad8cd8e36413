"""The commands that learn from images."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli import summaries
from fewlabel.cli.output import report
from fewlabel.errors import InputError


def demo(
    out: o.RunOut = Path("runs/demo"),
    budget: Annotated[str | None, Option(metavar="TIME", help="90s by default.")] = None,
    steps: o.Steps = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Try it on handwritten digits, with no download."""
    result = fewlabel.demo(
        out, budget=budget, steps=steps, seed=seed, device=device, precision=precision
    )
    report(summaries.fit_summary(result), asdict(result), as_json)


def fit(
    images: o.Images,
    labels: Annotated[Path, Option("--labels", metavar="LABELS", help=o.LABELS_HELP)],
    out: o.RunOut,
    test: o.Test = None,
    bands: o.Bands = None,
    path_column: o.PathColumn = None,
    label_column: o.LabelColumn = None,
    budget: o.Budget = None,
    steps: o.Steps = None,
    init: o.Init = "auto",
    method: o.Method = None,
    image_size: o.ImageSize = None,
    recipe: o.Recipe = None,
    settings: o.Set = None,
    augment: o.Augment = None,
    class_weights: Annotated[
        list[str] | None,
        Option(metavar="balanced|CLASS=WEIGHT ...", help="How much each class's labels count."),
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Do not write RUN/report.html.")] = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    micro_batch: o.MicroBatch = None,
    checkpoint_activations: o.CheckpointActivations = False,
    save_every: o.SaveEvery = None,
    logger: o.Logger = None,
    finish_collapsed: o.FinishCollapsed = False,
    as_json: o.Json = False,
) -> None:
    """Make a classifier from images and a few labels."""
    result = fewlabel.fit(
        images,
        labels,
        out,
        test=test,
        bands=o.parse_bands(bands),
        path_column=path_column,
        label_column=label_column,
        budget=budget,
        steps=steps,
        init=init,
        method=method,
        image_size=image_size,
        recipe=recipe,
        set=o.parse_settings(settings),
        augment=augment,
        class_weights=o.parse_weights(class_weights),
        report=not no_report,
        seed=seed,
        device=device,
        precision=precision,
        micro_batch=micro_batch,
        checkpoint_activations=checkpoint_activations,
        save_every=save_every,
        logger=logger,
        finish_collapsed=finish_collapsed,
    )
    report(summaries.fit_summary(result), asdict(result), as_json)


def pretrain(
    images: o.Images,
    out: Annotated[Path | None, Option(metavar="RUN", help=o.RUN_HELP)] = None,
    labels: Annotated[
        Path | None, Option("--labels", metavar="LABELS", help=f"To measure by. {o.LABELS_HELP}")
    ] = None,
    test: o.Test = None,
    bands: o.Bands = None,
    path_column: o.PathColumn = None,
    label_column: o.LabelColumn = None,
    budget: o.Budget = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    init: o.Init = "auto",
    method: o.Method = None,
    image_size: o.ImageSize = None,
    recipe: o.Recipe = None,
    settings: o.Set = None,
    augment: o.Augment = None,
    eval_every: Annotated[
        int | None, Option(metavar="N", help="Log the k-NN accuracy every N steps.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the recipe and its cost, and stop.")
    ] = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    micro_batch: o.MicroBatch = None,
    checkpoint_activations: o.CheckpointActivations = False,
    save_every: o.SaveEvery = None,
    logger: o.Logger = None,
    finish_collapsed: o.FinishCollapsed = False,
    as_json: o.Json = False,
) -> None:
    """Learn an encoder from unlabelled images."""
    options: dict[str, Any] = {
        "labels": labels,
        "test": test,
        "bands": o.parse_bands(bands),
        "path_column": path_column,
        "label_column": label_column,
        "budget": budget,
        "epochs": epochs,
        "steps": steps,
        "init": init,
        "method": method,
        "image_size": image_size,
        "recipe": recipe,
        "set": o.parse_settings(settings),
        "augment": augment,
        "eval_every": eval_every,
        "seed": seed,
        "device": device,
        "precision": precision,
        "micro_batch": micro_batch,
        "checkpoint_activations": checkpoint_activations,
        "save_every": save_every,
        "logger": logger,
        "finish_collapsed": finish_collapsed,
    }
    if dry_run:
        cost = fewlabel.dry_run(images, **options)
        report(summaries.dry_run_summary(cost), asdict(cost), as_json)
    elif out is None:
        raise InputError("pretrain needs a folder for the run. Add --out RUN, or --dry-run.")
    else:
        result = fewlabel.pretrain(images, out, **options)
        report(summaries.pretrain_summary(result), asdict(result), as_json)
