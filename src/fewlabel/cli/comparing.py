"""The commands that score encoders and compare ways of training them."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fewlabel
from fewlabel.cli import options as o
from fewlabel.cli import summaries
from fewlabel.cli.output import report
from fewlabel.request import PROTOCOLS

_Train = Annotated[Path, Option(metavar="DIR", help="Class folders to train on.")]
_Test = Annotated[Path, Option(metavar="DIR", help="Class folders to measure on.")]


def evaluate(
    model: o.Model,
    train: _Train,
    test: _Test,
    protocol: Annotated[str, Option(metavar="NAME", help=f"{', '.join(PROTOCOLS)}.")] = "lowshot",
    shots: Annotated[
        list[int] | None,
        Option(
            metavar="N ...", help="Labels a class. By default 1, 2 and 5 for lowshot, else all."
        ),
    ] = None,
    percent: Annotated[
        list[float] | None, Option(metavar="P ...", help="Percentage of each class's labels.")
    ] = None,
    subset: Annotated[
        list[Path] | None, Option(metavar="FILE.txt ...", help="Fixed lists of images to label.")
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Random draws of labels: 10 for lowshot, else 1.")
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="100 for linear; 30 for finetune and partial.")
    ] = None,
    passes: Annotated[
        int | None, Option(metavar="N", help="Augmented views of each image for linear: 5.")
    ] = None,
    learning_rate: Annotated[
        list[float] | None, Option(metavar="RATE ...", help="Of several, validation chooses one.")
    ] = None,
    image_size: o.ImageSize = None,
    bands: o.Bands = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    micro_batch: o.MicroBatch = None,
    checkpoint_activations: o.CheckpointActivations = False,
    as_json: o.Json = False,
) -> None:
    """Score an encoder by the papers' protocols."""
    result = fewlabel.evaluate(
        model,
        train,
        test,
        protocol=protocol,
        shots=shots,
        percent=percent,
        subset=subset,
        draws=draws,
        epochs=epochs,
        passes=passes,
        learning_rate=learning_rate,
        image_size=image_size,
        bands=o.parse_bands(bands),
        seed=seed,
        device=device,
        precision=precision,
        micro_batch=micro_batch,
        checkpoint_activations=checkpoint_activations,
    )
    report(summaries.evaluate_summary(result), asdict(result), as_json)


def ablate(
    study: Annotated[str, Argument(metavar="STUDY", help="A built-in study or a TOML file.")],
    train: _Train,
    test: _Test,
    out: Annotated[
        Path, Option(metavar="DIR", help="For the runs, table and plot. The same command resumes.")
    ],
    seeds: Annotated[list[int] | None, Option(metavar="N ...", help="A run for each.")] = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Weights to start from, or none.")
    ] = None,
    recipe: o.Recipe = None,
    settings: o.Set = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    micro_batch: o.MicroBatch = None,
    checkpoint_activations: o.CheckpointActivations = False,
    as_json: o.Json = False,
) -> None:
    """Compare variants of training over several seeds."""
    result = fewlabel.ablate(
        study,
        train,
        test,
        out,
        seeds=seeds,
        epochs=epochs,
        steps=steps,
        init=init,
        recipe=recipe,
        set=o.parse_settings(settings),
        device=device,
        precision=precision,
        micro_batch=micro_batch,
        checkpoint_activations=checkpoint_activations,
    )
    report(summaries.ablate_summary(result), asdict(result), as_json)
