"""The `fewlabel` command."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import fewlabel
from fewlabel import api
from fewlabel.cli import options as o
from fewlabel.cli import summaries
from fewlabel.errors import FewlabelError, InputError
from fewlabel.progress import say
from fewlabel.results import Embeddings, Predictions

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_LABELS_HELP = "A CSV file with path,label, or a folder of class folders."


def _show_version(asked: bool) -> None:
    if asked:
        print(fewlabel.__version__)
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn a folder of images and a few labels into a classifier, with MSN and NNCLR."""


@app.command()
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
    result = api.demo(
        out, budget=budget, steps=steps, seed=seed, device=device, precision=precision
    )
    _report(summaries.fit_summary(result), asdict(result), as_json)


@app.command()
def fit(
    images: o.Images,
    labels: Annotated[Path, Option("--labels", metavar="LABELS", help=_LABELS_HELP)],
    out: o.RunOut,
    test: o.Test = None,
    budget: o.Budget = None,
    steps: o.Steps = None,
    init: o.Init = api.DEFAULT_START,
    method: o.Method = None,
    image_size: o.ImageSize = None,
    recipe: o.Recipe = None,
    settings: o.Set = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Make a classifier from images and a few labels."""
    result = api.fit(
        images,
        labels,
        out,
        test=test,
        budget=budget,
        steps=steps,
        init=init,
        method=method,
        image_size=image_size,
        recipe=recipe,
        set=o.parse_settings(settings),
        seed=seed,
        device=device,
        precision=precision,
    )
    _report(summaries.fit_summary(result), asdict(result), as_json)


@app.command()
def pretrain(
    images: o.Images,
    out: o.RunOut,
    labels: Annotated[
        Path | None, Option("--labels", metavar="LABELS", help=f"Only to measure. {_LABELS_HELP}")
    ] = None,
    test: o.Test = None,
    budget: o.Budget = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the images.")] = None,
    steps: o.Steps = None,
    init: o.Init = api.DEFAULT_START,
    method: o.Method = None,
    image_size: o.ImageSize = None,
    recipe: o.Recipe = None,
    settings: o.Set = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Learn an encoder from unlabelled images."""
    result = api.pretrain(
        images,
        out,
        labels=labels,
        test=test,
        budget=budget,
        epochs=epochs,
        steps=steps,
        init=init,
        method=method,
        image_size=image_size,
        recipe=recipe,
        set=o.parse_settings(settings),
        seed=seed,
        device=device,
        precision=precision,
    )
    _report(summaries.pretrain_summary(result), asdict(result), as_json)


@app.command()
def evaluate(
    model: o.Model,
    train: Annotated[Path, Option(metavar="DIR", help="Class folders to take labels from.")],
    test: Annotated[Path, Option(metavar="DIR", help="Class folders to measure on.")],
    protocol: Annotated[str, Option(metavar="NAME", help="lowshot or knn.")] = "lowshot",
    shots: Annotated[
        list[int] | None, Option(metavar="N ...", help="Labels a class; 1, 2 and 5 by default.")
    ] = None,
    draws: Annotated[int, Option(metavar="N", help="Random draws of labels.")] = api.DEFAULT_DRAWS,
    image_size: o.ImageSize = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Score an encoder by the papers' protocols."""
    result = api.evaluate(
        model,
        train,
        test,
        protocol=protocol,
        shots=shots,
        draws=draws,
        image_size=image_size,
        seed=seed,
        device=device,
        precision=precision,
    )
    _report(summaries.evaluate_summary(result), asdict(result), as_json)


@app.command()
def predict(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder that fit wrote.")],
    images: o.Images,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Gets path, label and confidence.")],
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Label every image in a folder."""
    result = api.predict(run, images, out, overwrite=overwrite, device=device, precision=precision)
    _report_file(result, out, as_json)


@app.command()
def embed(
    model: o.Model,
    images: o.Images,
    out: Annotated[Path, Option(metavar="FILE.npz", help="Gets paths and embeddings.")],
    image_size: o.ImageSize = None,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    as_json: o.Json = False,
) -> None:
    """Save the features of every image in a folder."""
    result = api.embed(
        model,
        images,
        out,
        image_size=image_size,
        overwrite=overwrite,
        device=device,
        precision=precision,
    )
    _report_file(result, out, as_json)


def _report(lines: Iterable[str], fields: Mapping[str, Any], as_json: bool) -> None:
    text = "\n".join(lines).encode(errors="replace").decode()  # file names may not be Unicode
    print(text, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(fields))


def _report_file(result: Predictions | Embeddings, out: Path, as_json: bool) -> None:
    count, skipped = len(result.paths), [asdict(entry) for entry in result.skipped]
    lines = [*summaries.skipped_summary(result.skipped), f"Wrote {count:,} images' rows to {out}."]
    _report(lines, {"images": count, "skipped": skipped, "out": str(out)}, as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        words = sys.argv[1:] if arguments is None else arguments
        app(o.repeat_list_options(words), prog_name="fewlabel")
    except (FewlabelError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError | PermissionError) else 1)
